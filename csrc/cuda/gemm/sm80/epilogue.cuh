// Takes a tile's sums through shared memory to the epilogue that the problem names.
#pragma once

#include "cuda/collective.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sm80/config.cuh"
#include "cuda/unpermute.cuh"

namespace moe::gemm::sm80 {

template <typename C>
class TileEpilogue {
  using T = typename C::T;

 public:
  MOE_DEVICE TileEpilogue(const Problem& problem, const Work& work, bool aligned, char* shared)
      : problem_(problem), work_(work), aligned_(aligned), staged_(reinterpret_cast<T*>(shared)) {}

  MOE_DEVICE void run(const typename C::Sums& sums) const {
    __syncthreads();
    stage(sums);
    __syncthreads();
    if constexpr (C::kLayout == Layout::kOuter) {
      store(problem_.out);
    } else if (problem_.epilogue == Epilogue::kActivationGradient) {
      if constexpr (!C::kFp8) activation_gradient();
    } else {
      const bool activates = problem_.epilogue == Epilogue::kActivate;
      if (void* const matrix = activates ? problem_.pre : problem_.out) store(matrix);
      if (activates) {
        activate();
      } else if constexpr (is_for_decode(C::kTile)) {
        if (problem_.combine.arrivals) combine();
      }
    }
  }

 private:
  MOE_DEVICE int rows() const { return min(work_.rows.size(), C::kRows); }
  MOE_DEVICE Eight<T> staged(int row, int place) const {
    return Eight<T>::load(staged_ + row * C::kStagedStride + place);
  }

  // This thread's first row, where `lanes` threads share one. Eight threads must read eight different 16-byte banks.
  static MOE_DEVICE int first_row(uint32_t lanes) {
    const uint32_t group = threadIdx.x / lanes;
    return lanes >= 8 ? group : group / 8 * 8 + group * lanes % 8 + group % 8 * lanes / 8;
  }

  MOE_DEVICE void stage(const typename C::Sums& sums) const {
    const int row = C::warp_row() + lane_index() / 4, place = C::warp_column() + lane_index() % 4 * 2;
    C::each_sum([&](int i, int j, int k) {
      if (k % 2 != 0) return;
      T* const to = staged_ + (row + 16 * i + 4 * k) * C::kStagedStride + place + 8 * j;
      Pack<T, 2>::round({sums[i][j][k], sums[i][j][k + 1]}).store(to);
    });
  }

  MOE_DEVICE void store(void* matrix) const {
    constexpr int kLanes = C::kColumns / 8;  // of one row
    const int place = threadIdx.x % kLanes * 8;
    const Span columns = C::columns_at(problem_, work_, place);
#pragma unroll 2
    for (int row = first_row(kLanes); row < rows(); row += C::kThreads / kLanes) {
      Place<T>(matrix, problem_.columns(), work_.rows.begin + row, columns, aligned_).store(staged(row, place));
    }
  }

  MOE_DEVICE void activate() const {
    const Gating gating = problem_.activation.gating;
    const uint32_t width = C::kColumns / problem_.activation.inputs(), lanes = width / 8;
    const int place = threadIdx.x % lanes * 8;
    const int first = pre_columns(gating, width, place, false).begin,
              second = pre_columns(gating, width, place, true).begin;
#pragma unroll 1
    for (int row = first_row(lanes); row < rows(); row += C::kThreads / lanes) {
      store_activation<T>(problem_, aligned_, work_.rows.begin + row, work_.column_tile * width + place,
                          {staged(row, first), staged(row, second)});
    }
  }

  MOE_DEVICE void activation_gradient() const {
    constexpr int kLanes = C::kColumns / 8, kRowsAtOnce = C::kThreads / kLanes;
    const int place = threadIdx.x % kLanes * 8, end = work_.rows.begin + rows();
    const auto share = [&](int row) {
      return ActivationGradient<T>(problem_, problem_.activation, aligned_, row, end,
                                   work_.column_tile * C::kColumns + place);
    };
    int row = work_.rows.begin + first_row(kLanes);
    Pre<T> next_pre = share(row).load_pre();
    float next_weight = ActivationGradient<T>::routing_weight(problem_, row, end);
#pragma unroll 1
    for (int first = 0; first < rows(); first += kRowsAtOnce, row += kRowsAtOnce) {
      const Pre<T> pre = next_pre;
      const float weight = next_weight;
      next_pre = share(row + kRowsAtOnce).load_pre();
      next_weight = ActivationGradient<T>::routing_weight(problem_, row + kRowsAtOnce, end);
      share(row).store(pre, staged((row - work_.rows.begin) % C::kRows, place), weight);
    }
  }

  // Counts the values that have been stored in this tile's segment. Spare rows are stored too, so the total is known.
  MOE_DEVICE void combine() const {
    static_assert(Segment<T, 1>::kColumns == Combine::kColumns && Combine::kColumns % C::kColumns == 0);
    const UnpermuteParams& params = problem_.combine.params;
    const int column = work_.column_tile * C::kColumns, segment = column / Combine::kColumns;
    const int mine = rows() * min(C::kColumns, params.width - column);
    const int all = problem_.groups.num_rows * min(Combine::kColumns, params.width - segment * Combine::kColumns);
    if (!arrives_last(problem_.combine.arrivals + segment, mine, all)) return;
    for (int token = warp_index(); token < params.map.num_tokens; token += C::kThreads / 32) {
      unpermute_segment<T, 1>(params, token, segment);
    }
  }

  const Problem& problem_;
  const Work& work_;
  bool aligned_;
  T* staged_;
};

}  // namespace moe::gemm::sm80

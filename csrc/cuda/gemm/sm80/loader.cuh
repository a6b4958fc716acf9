// Fills the stages of one operand from global memory. A thread copies the same chunk of every few lines, and zeros
// where there is nothing to copy. A loader's calls go through the reduction in order.
#pragma once

#include "cuda/gemm/sm80/config.cuh"
#include "cuda/ptx/copy.cuh"

namespace moe::gemm::sm80 {

template <typename Shared, int kThreads>
struct Share {
  using Element = typename Shared::Element;
  static constexpr int kChunks = Shared::kLineBytes / 16, kLinesAtOnce = kThreads / kChunks;
  static constexpr int kPasses = ceil_div(Shared::kLines, kLinesAtOnce);

  static MOE_DEVICE int line(int pass) { return threadIdx.x / kChunks + pass * kLinesAtOnce; }
  static MOE_DEVICE int index() { return threadIdx.x % kChunks * Shared::kChunkValues; }

  // In each pass, copies the first `count` values (any number) at from[pass], if present[pass].
  static MOE_DEVICE void copy(char* tile, const Element* const (&from)[kPasses], const bool (&present)[kPasses],
                              int count, bool aligned) {
    if (aligned || sizeof(Element) == 1) {
      MOE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (Shared::kLines % kLinesAtOnce != 0 && line(pass) >= Shared::kLines) break;
        const uint32_t to = ptx::shared_address(tile) + Shared::offset(line(pass), index());
        ptx::copy_async(to, from[pass], present[pass] && count > 0);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < Shared::kChunkValues; ++i) {
      MOE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (Shared::kLines % kLinesAtOnce != 0 && line(pass) >= Shared::kLines) break;
        Element* to = reinterpret_cast<Element*>(tile + Shared::offset(line(pass), index()));
        to[i] = present[pass] && i < count ? from[pass][i] : Element{};
      }
    }
  }
};

// For lines that run along the reduction: each stage takes the next values of the same lines.
template <typename Shared, int kThreads>
class AlongDepthLoader : Share<Shared, kThreads> {
  using Base = Share<Shared, kThreads>;
  using Base::kPasses;
  using typename Base::Element;

 public:
  // source(i) is the line of `matrix` that goes to line i of the tile, or -1.
  template <typename Source>
  MOE_DEVICE AlongDepthLoader(const Element* matrix, int64_t stride, int depth, Source source)
      : left_(depth - Base::index()) {
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = source(Base::line(pass));
      present_[pass] = line >= 0;
      from_[pass] = matrix + max(line, 0) * stride + Base::index();
    }
  }

  MOE_DEVICE void load_next(char* tile, bool aligned) {
    Base::copy(tile, from_, present_, left_, aligned);
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) from_[pass] += Shared::kDepth;
    left_ -= Shared::kDepth;
  }

 private:
  const Element* from_[kPasses];
  bool present_[kPasses];
  int left_;
};

// For lines that run across the reduction: each stage takes the same values of the next lines.
template <typename Shared, int kThreads>
class AcrossDepthLoader : Share<Shared, kThreads> {
  using Base = Share<Shared, kThreads>;
  using Base::kPasses;
  using typename Base::Element;

 public:
  // columns_at(i) are the columns of `matrix` from the one that goes to place i of the tile. `gather` may be null.
  template <typename ColumnsAt>
  MOE_DEVICE AcrossDepthLoader(const Element* matrix, int64_t stride, Span lines, const Gather* gather,
                               ColumnsAt columns_at)
      : stride_(stride), lines_(lines), gather_(gather) {
    const Span columns = columns_at(Base::index());
    from_ = matrix + columns.begin;
    count_ = columns.size();
    look_ahead();
  }

  MOE_DEVICE void load_next(char* tile, bool aligned) {
    const Element* from[kPasses];
    bool present[kPasses];
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int line = lines_.begin + Base::line(pass);
      present[pass] = gather_ ? gather_->exists(slots_[pass]) : line < lines_.end;
      from[pass] = from_ + (gather_ ? gather_->token(slots_[pass]) : uint32_t(line)) * stride_;
    }
    Base::copy(tile, from, present, count_, aligned);
    lines_.begin += Shared::kDepth;
    look_ahead();
  }

 private:
  MOE_DEVICE void look_ahead() {
    if (!gather_) return;
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      slots_[pass] = gather_->slot(lines_.begin + Base::line(pass), lines_.end);
  }

  const Element* from_;
  int64_t stride_;
  int count_;
  Span lines_;
  const Gather* gather_;
  int slots_[kPasses] = {};
};

// One side of an outer product, from column `first` on.
template <typename C, typename Shared>
MOE_DEVICE auto outer_loader(const Problem& problem, const Work& work, const Rows& rows, int first) {
  return AcrossDepthLoader<Shared, C::kThreads>(static_cast<const typename C::T*>(rows.data), rows.width, work.depth,
                                                rows.gathered ? &problem.gather : nullptr,
                                                [&](int place) { return Span{first + place, rows.width}; });
}

template <typename C>
MOE_DEVICE auto a_loader(const Problem& problem, const Work& work) {
  const Rows& a = problem.a;
  if constexpr (C::kLayout == Layout::kOuter) {
    return outer_loader<C, typename C::A>(problem, work, a, work.rows.begin - work.expert * a.width);
  } else {
    return AlongDepthLoader<typename C::A, C::kThreads>(
        static_cast<const typename C::T*>(a.data), a.width, work.depth.end, [&](int place) {
          const int row = work.rows.begin + place;
          if (!a.gathered) return row < work.rows.end ? row : -1;
          const int slot = problem.gather.slot(row, work.rows.end);
          return problem.gather.exists(slot) ? int(problem.gather.token(slot)) : -1;
        });
  }
}

template <typename C>
MOE_DEVICE auto b_loader(const Problem& problem, const Work& work) {
  using B = typename C::B;
  if constexpr (C::kLayout == Layout::kOuter) {
    return outer_loader<C, B>(problem, work, problem.b, work.column_tile * C::kColumns);
  } else {
    const Weights& weights = problem.weights;
    const auto* matrix = static_cast<const typename B::Element*>(weights.data) + work.expert * weights.expert_stride;
    const auto columns_at = [&](int place) { return C::columns_at(problem, work, place); };
    if constexpr (B::kAlongDepth) {
      return AlongDepthLoader<B, C::kThreads>(matrix, weights.stride, work.depth.end, [&](int place) {
        return columns_at(place).size() > 0 ? columns_at(place).begin : -1;
      });
    } else {
      return AcrossDepthLoader<B, C::kThreads>(matrix, weights.stride, work.depth, nullptr, columns_at);
    }
  }
}

}  // namespace moe::gemm::sm80

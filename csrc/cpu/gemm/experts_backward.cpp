// The gradients of the experts' MLP, in waves of whole experts. With g a row's output gradient and w its weight:
//   by_hidden = g @ down, unweighted, so that its dot product with the activation is the gradient of w
//   by_pre = w * by_hidden * the activation's slopes, and hidden = w * the activation
//   grad_down = g^T @ hidden, grad_up = by_pre^T @ x, and grad_x sums by_pre @ up
// All threads share each step, and a step that no wanted gradient needs is left out.
#include <optional>
#include <tuple>

#include "cpu/gemm/gates.h"
#include "cpu/gemm/sum_rows.h"
#include "cpu/gemm/waves.h"

namespace moe {
namespace {

template <typename T>
class Backward {
 public:
  Backward(const ExpertsBackwardParams& params, int64_t capacity, Scratch& scratch)
      : params_(params), d_(params.down.outputs), n_(params.down.inputs), pre_width_(params.up.outputs) {
    const bool needs_by_pre = params.grad_x || params.grad_up || params.grad_up_bias;
    std::tie(grad_rows_, by_pre_, by_hidden_, hidden_, x_rows_, by_x_) = std::tuple_cat(
        wave_buffers<T>(scratch, capacity,
                        {d_, needs_by_pre ? pre_width_ : 0, needs_by_pre || params.grad_weights.data ? n_ : 0,
                         params.grad_down ? n_ : 0, params.grad_up ? d_ : 0, params.grad_x ? d_ : 0}));
    if (params.grad_x) grad_x_.emplace(params.grad_x, params.map.num_tokens, d_, scratch);
  }

  void run(const std::vector<Wave>& waves) {
    zero_the_unreached();
    for (const Wave& wave : waves) {
      origins_.find(params_, wave);
      gather(origins_, params_.grad_y, d_, grad_rows_);
      if (by_hidden_) {
        for (const Share& share : wave.shares) {
          products_.push_back(times_weights(share, grad_rows_, params_.down.transpose(), nullptr, by_hidden_));
        }
        multiply_products();
      }
      if (by_hidden_ || hidden_) differentiate(wave);

      if (x_rows_) gather(origins_, params_.x, d_, x_rows_);
      for (const Share& share : wave.shares) {
        if (by_x_) products_.push_back(times_weights(share, by_pre_, params_.up.transpose(), nullptr, by_x_));
        if (hidden_) add_weight_gradient(share, params_.down, grad_rows_, hidden_, params_.grad_down);
        if (x_rows_) add_weight_gradient(share, params_.up, by_pre_, x_rows_, params_.grad_up);
      }
      multiply_products();

      if (grad_x_) grad_x_->add(origins_, by_x_, nullptr);
      sum_bias_gradients(wave, grad_rows_, d_, origins_.weights.data(), params_.grad_down_bias);
      sum_bias_gradients(wave, by_pre_, pre_width_, nullptr, params_.grad_up_bias);
    }
    if (grad_x_) grad_x_->finish();
  }

 private:
  // The gradients that no wave writes: those of experts with no rows, and of slots with none.
  void zero_the_unreached() const {
    const Groups& groups = params_.groups;
    for (int expert = 0; expert < groups.num_experts; ++expert) {
      if (groups.offsets[expert] < groups.offsets[expert + 1]) continue;
      const auto zero = [&](void* stack, int64_t size) {
        if (stack) fill_zeros(static_cast<T*>(stack) + expert * size, size);
      };
      zero(params_.grad_up, pre_width_ * d_);
      zero(params_.grad_down, d_ * n_);
      zero(params_.grad_up_bias, pre_width_);
      zero(params_.grad_down_bias, d_);
    }
    if (params_.grad_weights.data) fill_zeros(params_.grad_weights, params_.map.num_tokens * params_.map.k);
  }

  void differentiate(const Wave& wave) const {
    parallel_for(wave.num_rows, grain(8 * n_), [&](int64_t begin, int64_t end) {
      const Share* share = wave.shares.data();
      for (int64_t row = begin; row < end; ++row) {
        while (row >= share->first + share->count) ++share;
        float by_weight =
            differentiate_row(static_cast<const T*>(params_.pre) + (wave.first_row + row) * pre_width_, row);
        if (!params_.grad_weights.data || origins_.slots[row] < 0) continue;
        if (params_.down_bias) {
          by_weight += dot(grad_rows_ + row * d_, static_cast<const T*>(params_.down_bias) + share->expert * d_, d_);
        }
        write(params_.grad_weights, origins_.slots[row], by_weight);
      }
    });
  }

  // Fills a row of hidden and of by_pre, and returns the dot product of by_hidden and the activation.
  float differentiate_row(const T* pre, int64_t row) const {
    const Activation activation = params_.activation;
    const float weight = origins_.weights[row];
    const int64_t n = n_;
    const T* const by_hidden = by_hidden_ ? by_hidden_ + row * n : nullptr;
    T* const hidden = hidden_ ? hidden_ + row * n : nullptr;
    T* const by_pre = by_pre_ ? by_pre_ + row * pre_width_ : nullptr;
    Vec by_weight = {};
    for_each_vector(n, [&](int64_t i, auto count) MOE_INLINE_LAMBDA {
      const Activated<Vec> activated = activate_columns(activation, pre, n, i, count);
      const Vec unweighted = by_hidden ? load(by_hidden + i, count) : Vec{}, weighted = weight * unweighted;
      by_weight += unweighted * rounded<T>(activated.value);  // as the forward pass multiplied it
      if (hidden) store(hidden + i, weight * activated.value, count);
      if (by_pre)
        store_columns(activation.gating, by_pre, n, i, count, weighted * activated.by_gate, weighted * activated.by_up);
    });
    return sum_lanes(by_weight);
  }

  void add_weight_gradient(const Share& share, const Weights& weights, const T* by_output, const T* input,
                           void* stack) {
    int left_width = weights.outputs, right_width = weights.inputs;
    const T *left = by_output, *right = input;
    if (weights.transposed) std::swap(left, right), std::swap(left_width, right_width);
    products_.push_back(outer(left + share.first * left_width, left_width, right + share.first * right_width,
                              right_width, share.count, stack, share.expert));
  }

  static void sum_bias_gradients(const Wave& wave, const T* rows, int64_t width, const float* weights, void* stack) {
    if (!stack) return;
    for (const Share& share : wave.shares) {
      sum_rows(rows + share.first * width, share.count, width, weights ? weights + share.first : nullptr,
               static_cast<T*>(stack) + share.expert * width);
    }
  }

  void multiply_products() {
    multiply(params_.dtype, products_);
    products_.clear();
  }

  const ExpertsBackwardParams& params_;
  const int64_t d_, n_, pre_width_;
  T *grad_rows_, *by_hidden_, *by_pre_, *hidden_, *x_rows_, *by_x_;  // a wave's rows of each; null where not needed
  std::optional<TokenSums<T>> grad_x_;
  Origins origins_;
  std::vector<Product> products_;
};

}  // namespace

void run(const ExpertsBackwardParams& params, Cpu cpu) {
  const int64_t width = 3 * params.down.outputs + 2 * params.down.inputs + params.up.outputs;
  const std::vector<Wave> waves = cut_waves(params.groups, width * size_of(params.dtype), Cuts::kBetweenExperts);
  with_type(params.dtype, [&]<typename T> { Backward<T>(params, most_rows(waves), cpu.scratch).run(waves); });
}

}  // namespace moe

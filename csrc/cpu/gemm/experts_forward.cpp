// The experts' MLP, wave by wave: gather, multiply by `up`, activate, multiply by `down`, and add into the tokens.
// All threads share each step. Inference runs the same steps as training, with the pre-activation in scratch.
#include "cpu/gemm/gates.h"
#include "cpu/gemm/waves.h"

namespace moe {
namespace {

template <typename T>
void activate_rows(const Activation activation, const T* pre, int64_t num_rows, int64_t n, T* hidden) {
  parallel_for(num_rows, grain(4 * n), [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* const from = pre + row * n * activation.inputs();
      for_each_vector(n, [=](int64_t i, auto count) {
        store(hidden + row * n + i, activate_columns(activation, from, n, i, count).value, count);
      });
    }
  });
}

template <typename T>
void forward(const ExpertsForwardParams& params, Scratch& scratch) {
  const int64_t d = params.down.outputs, n = params.down.inputs, pre_width = params.up.outputs;
  const std::vector<Wave> waves = cut_waves(params.groups, (d + n + pre_width) * sizeof(T), Cuts::kAnywhere);
  // `rows` holds the inputs, and then the outputs.
  const auto buffers = wave_buffers<T>(scratch, most_rows(waves), {d, n, params.pre ? 0 : pre_width});
  T *const rows = buffers[0], *const hidden = buffers[1], *const spare_pre = buffers[2];
  TokenSums<T> y(params.y, params.map.num_tokens, d, scratch);
  Origins origins;
  std::vector<Product> products;

  for (const Wave& wave : waves) {
    const auto project = [&](const T* in, const Weights& weights, const void* biases, T* out) {
      products.clear();
      for (const Share& share : wave.shares) products.push_back(times_weights(share, in, weights, biases, out));
      multiply(params.dtype, products, params.options.batch_invariant);
    };
    T* const pre = params.pre ? static_cast<T*>(params.pre) + wave.first_row * pre_width : spare_pre;
    origins.find(params, wave);
    gather(origins, params.x, d, rows);
    project(rows, params.up, params.up_bias, pre);
    activate_rows(params.activation, pre, wave.num_rows, n, hidden);
    project(hidden, params.down, params.down_bias, rows);
    y.add(origins, rows, origins.weights.data());
  }
  y.finish();
}

}  // namespace

void run(const ExpertsForwardParams& params, Cpu cpu) {
  with_type(params.dtype, [&]<typename T> { forward<T>(params, cpu.scratch); });
}

}  // namespace moe

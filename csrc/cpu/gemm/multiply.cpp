// Chooses each product's method. A block is summed in fp32 by it, and then rounded into the output. Depth is never
// divided between threads, so their number changes no bits.
// Where torch's BLAS has the faster unit, the large products go to it instead, one after another, and get its bits.
#include "cpu/gemm/multiply.h"

#include <memory>
#include <vector>

#include "common/blas.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/queues.h"
#include "cpu/gemm/stacked.h"
#include "cpu/gemm/streamed.h"

namespace moe::inline MOE_CPU {
namespace {

constexpr int kLeastBlasSide = 32;

// The thresholds in rows were chosen by timing.
template <typename Words, typename T>
Recipe recipe_for(const Product& product, bool batch_invariant) {
  const Matrix& b = product.b;
  const int rows = product.rows;
  if (b.transposed) {
    // Shorter chunks leave room for more columns, and so read memory in longer runs.
    const bool any_rows = batch_invariant || product.a.transposed;
    const int words = any_rows || rows > 96 ? kChunkWords : rows > kTileRows ? 64 : 1024 / kPanelColumns;
    return {Method::kPacked, kBlockRows, product.depth > words * Words::kDepth ? kMostSpanWords / words : kWhole,
            words};
  }
  const bool stacks = kCanStack<Words, T> && !b.scales && product.depth >= 128;
  const int streamed_rows = stacks ? 2 : b.scales ? 6 : kLanes == 16 ? 10 : kMostStreamedRows;
  if (rows <= streamed_rows && !batch_invariant) return {Method::kStreamed};
  if (stacks) return {Method::kStacked, kMostStackedRows<Words>};
  return {Method::kPacked};
}

// Kept from call to call: fresh pages would cost more than a small product does.
Workspace& workspace() {
  static thread_local const std::unique_ptr<Workspace> space(new Workspace);
  return *space;
}

template <typename Words, typename T>
void compute(const Block& block) {
  const Product& product = *block.product;
  const Operand<Words, T> a(product.a, product.depth);
  Workspace& space = workspace();
  const auto sum = [&](const auto& b) {
    block.method == Method::kStreamed ? multiply_streamed(block, a, b, space) : multiply_packed(block, a, b, space);
  };
  if (product.depth == 0) {
    std::fill_n(space.sums, block.rows.size() * sums_stride(block), 0.0f);
    write_out<T>(block, block.columns, space);
  } else if (product.b.scales) {
    sum(Operand<Words, Float8>(product.b, product.depth));
  } else if (block.method != Method::kStacked) {
    sum(Operand<Words, T>(product.b, product.depth));
  } else if constexpr (kCanStack<Words, T>) {
    multiply_stacked(block, a, Operand<Words, T>(product.b, product.depth), space);
  }
}

template <typename Words, typename T>
void multiply_as(std::span<const Product> products, bool batch_invariant) {
  Queues(products, [&](const Product& product) {
    return recipe_for<Words, T>(product, batch_invariant);
  }).run(compute<Words, T>);
}

void multiply_here(DType dtype, std::span<const Product> products, bool batch_invariant) {
#ifdef __AVX512BF16__
  if (dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16")) {
    return multiply_as<PairWords, BFloat16>(products, batch_invariant);
  }
#endif
  with_type(dtype, [&]<typename T> { multiply_as<FloatWords, T>(products, batch_invariant); });
}

}  // namespace

void multiply(DType dtype, std::span<const Product> products, bool batch_invariant) {
  if (batch_invariant || !blas_is_faster(dtype)) return multiply_here(dtype, products, batch_invariant);
  std::vector<Product> kept;
  for (const Product& product : products) {
    const bool large = std::min({product.rows, product.columns, product.depth}) >= kLeastBlasSide;
    large && !product.b.scales && !product.float_out ? blas_multiply(dtype, product) : kept.push_back(product);
  }
  multiply_here(dtype, kept, false);
}

}  // namespace moe::inline MOE_CPU

// Cuts products into blocks, which threads take from one queue. A block is summed in fp32 by the streamed or the packed
// kernel and then rounded into the output. Depth is never divided between threads, so their number changes no bits.
// Where torch's BLAS has the faster unit, the large products go to it instead, one after another.
#include "cpu/gemm/multiply.h"

#include <atomic>
#include <memory>
#include <vector>

#include "common/blas.h"
#include "common/threads.h"
#include "cpu/gemm/packed.h"
#include "cpu/gemm/streamed.h"

namespace moe::inline MOE_CPU {
namespace {

constexpr double kLeastCostOfThread = 1 << 20;  // some tens of microseconds
constexpr int kBlocksOfThread = 6;
constexpr int kLeastBlasSide = 32;

// In multiply-adds. Reading `b` and writing `out` cost as much as a few more rows and a little more depth.
double cost_of(int rows, int columns, int depth) { return (rows + 12.0) * columns * (depth + 12.0); }

// Appends the blocks of a product, cut to about `cost` where they would be larger.
void cut(const Product& product, double cost, std::vector<Block>& blocks) {
  if (product.rows == 0 || product.columns == 0) return;
  const int rows = ceil_div(product.rows, ceil_div(product.rows, kBlockRows));
  const int all_panels = ceil_div(product.columns, kPanelColumns);
  const int most_panels = std::clamp<double>(cost / cost_of(rows, kPanelColumns, product.depth), 64 / kPanelColumns,
                                             kBlockSums / (rows * kPanelColumns));
  const int columns = ceil_div(all_panels, ceil_div(all_panels, most_panels)) * kPanelColumns;
  for (int row = 0; row < product.rows; row += rows) {
    for (int column = 0; column < product.columns; column += columns) {
      blocks.push_back(
          {&product, Range{0, product.rows}.part(row, rows), Range{0, product.columns}.part(column, columns)});
    }
  }
}

// Kept from call to call: fresh pages would cost more than a small product does.
Workspace& workspace() {
  static thread_local const std::unique_ptr<Workspace> space(new Workspace);
  return *space;
}

template <typename T, typename Words>
void compute(const Block& block, bool batch_invariant) {
  const Product& product = *block.product;
  Workspace& space = workspace();
  const auto sum = [&](const auto& b) {
    const Operand<Words, T> a(product.a, product.depth);
    if (is_worth_streaming(product) && !batch_invariant) return multiply_streamed(block, a, b, space);
    multiply_packed(block, a, b, space);
  };
  if (product.depth == 0) {
    std::fill_n(space.sums, block.rows.size() * sums_stride(block), 0.0f);
    write_out<T>(block, block.columns, space);
  } else if (product.b.scales) {
    sum(Operand<Words, Float8>(product.b, product.depth));
  } else {
    sum(Operand<Words, T>(product.b, product.depth));
  }
}

auto* kernel_for(DType dtype) {
#ifdef __AVX512BF16__
  if (dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16")) return &compute<BFloat16, PairWords>;
#endif
  return with_type(dtype, []<typename T> { return &compute<T, FloatWords>; });
}

void multiply_here(DType dtype, std::span<const Product> products, bool batch_invariant) {
  double cost = 0;
  for (const Product& product : products) cost += cost_of(product.rows, product.columns, product.depth);
  const int threads = std::clamp<double>(cost / kLeastCostOfThread, 1, thread_count());

  std::vector<Block> blocks;
  for (const Product& product : products)
    cut(product, threads == 1 ? cost : cost / (threads * kBlocksOfThread), blocks);

  const auto kernel = kernel_for(dtype);
  std::atomic<size_t> next = 0;
  parallel_for(threads, 1, [&](int64_t, int64_t) {
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < blocks.size();)
      kernel(blocks[i], batch_invariant);
  });
}

}  // namespace

void multiply(DType dtype, std::span<const Product> products, bool batch_invariant) {
  if (batch_invariant || !blas_is_faster(dtype)) return multiply_here(dtype, products, batch_invariant);
  std::vector<Product> kept;
  for (const Product& product : products) {
    const bool large = std::min({product.rows, product.columns, product.depth}) >= kLeastBlasSide;
    large && !product.b.scales ? blas_multiply(dtype, product) : kept.push_back(product);
  }
  multiply_here(dtype, kept, false);
}

}  // namespace moe::inline MOE_CPU

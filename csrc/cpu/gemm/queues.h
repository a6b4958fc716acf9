// Cuts a list of products into blocks, and hands them to threads.
// Each thread has a queue: its own stretch of the list, whose rows it has mostly written itself and will read again.
// Rows that pass between cores with no cache in common are slow to read and write. A thread whose queue is empty takes
// from the others, and blocks shrink towards the end of each, so that all finish together.
#pragma once

#include <atomic>
#include <cmath>
#include <span>
#include <vector>

#include "common/threads.h"
#include "cpu/gemm/block.h"

namespace moe::inline MOE_CPU {

// How a product is to be computed, and the largest blocks that allows.
struct Recipe {
  Method method;
  int most_rows = kBlockRows, most_columns = kWhole;
  int chunk_words = kChunkWords;
};

class Queues {
 public:
  template <typename RecipeFor>
  Queues(std::span<const Product> products, const RecipeFor& recipe_for) {
    double total = 0;
    for (const Product& product : products) total += cost_of(product);
    queues_ = std::vector<Queue>(std::clamp<double>(total / kLeastCostOfThread, 1, thread_count()));
    const double stretch = total / queues_.size();

    blocks_.reserve(products.size());
    double done = 0;
    for (const Product& product : products) {
      const double end_of_stretch = (std::floor(done / stretch) + 1) * stretch;
      done += cost_of(product);
      cut(product, recipe_for(product),
          queues_.size() == 1 ? total : std::max((end_of_stretch - done) / 2, stretch / kFine));
    }
    deal();
  }

  // Calls body(block) for each, across threads.
  template <typename Body>
  void run(const Body& body) {
    parallel_for(queues_.size(), 1, [&](int64_t own, int64_t) {
      for (size_t turn = 0; turn < queues_.size(); ++turn) {
        Queue& queue = queues_[(own + turn) % queues_.size()];
        for (size_t i; (i = queue.next.fetch_add(1, std::memory_order_relaxed)) < queue.end;) body(blocks_[i]);
      }
    });
  }

 private:
  static constexpr double kLeastCostOfThread = 1 << 20;  // some tens of microseconds
  static constexpr int kFine = 32;                       // blocks shrink to 1 / kFine of a stretch

  struct alignas(kCacheLine) Queue {
    std::atomic<size_t> next;
    size_t end;
  };

  // In multiply-adds. Reading `b` and writing `out` cost as much as a few more rows and a little more depth.
  static double cost_of(int rows, int columns, int depth) { return (rows + 12.0) * columns * (depth + 12.0); }
  static double cost_of(const Product& product) { return cost_of(product.rows, product.columns, product.depth); }
  static double cost_of(const Block& block) {
    return cost_of(block.rows.size(), block.columns.size(), block.product->depth);
  }

  // Into blocks that a thread has room for, of about `cost` where they would be larger.
  void cut(const Product& product, const Recipe& recipe, double cost) {
    if (product.rows == 0 || product.columns == 0) return;
    const int rows = ceil_div(ceil_div(product.rows, ceil_div(product.rows, recipe.most_rows)), kLanes) * kLanes;
    const int all_panels = ceil_div(product.columns, kPanelColumns);
    const int most_panels =
        std::clamp<double>(cost / cost_of(std::min(rows, product.rows), kPanelColumns, product.depth),
                           64 / kPanelColumns, std::min(kBlockSums / rows, recipe.most_columns) / kPanelColumns);
    const int columns = ceil_div(all_panels, ceil_div(all_panels, most_panels)) * kPanelColumns;
    for (int row = 0; row < product.rows; row += rows) {
      for (int column = 0; column < product.columns; column += columns) {
        blocks_.push_back({&product, Range{0, product.rows}.part(row, rows),
                           Range{0, product.columns}.part(column, columns), recipe.method, recipe.chunk_words});
      }
    }
  }

  // Every other thread starts with its tallest blocks and the rest with their shortest, so that one which waits for
  // memory runs beside one which leaves it the bandwidth. The small blocks at the end stay there.
  void deal() {
    double left = 0;
    for (const Block& block : blocks_) left += cost_of(block);
    const double stretch = left / queues_.size();
    auto block = blocks_.begin();
    const auto pass = [&](double stretches_left) {
      for (; block != blocks_.end() && left > stretches_left * stretch; ++block) left -= cost_of(*block);
    };
    for (int i = 0, count = queues_.size(); i < count; ++i) {
      const auto first = block;
      pass(count - i - 0.875);
      if (count > 1) {
        std::stable_sort(first, block, [&](const Block& a, const Block& b) {
          return i % 2 ? a.product->rows < b.product->rows : a.product->rows > b.product->rows;
        });
      }
      pass(i + 1 < count ? count - i - 1 : -1);
      for (auto at = first; block - at > 1; ++at) at->next = &at[1];
      queues_[i].next = first - blocks_.begin(), queues_[i].end = block - blocks_.begin();
    }
  }

  std::vector<Block> blocks_;
  std::vector<Queue> queues_;
};

}  // namespace moe::inline MOE_CPU

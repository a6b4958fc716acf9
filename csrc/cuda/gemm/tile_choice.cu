// Which tile a problem gets. The thresholds come from arithmetic and from other libraries' published tuning; the GPU
// report's sweep times every tile beside this choice.
#include "cuda/gemm/sm80/launch.cuh"
#include "cuda/gemm/sm90/launch.cuh"

namespace moe::gemm {
namespace {

// A tile is taken if the problem reaches all three of its minimums. The first row that fits wins.
constexpr struct {
  Tile tile;
  int rows;     // of an average expert's output
  int depth;    // of the reduction: a short one cannot hide an epilogue that nothing overlaps
  float waves;  // tiles for each multiprocessor
} kChoices[] = {
    {Tile::kCooperative, 65, 1024, 2},  // it also takes any outer product, but never the heaviest epilogue
    {Tile::kPingPong, 11, 0, 0.75f},    // and so every other large problem on Hopper
    {Tile::kWide, 65, 1024, 2},        {Tile::kSquare, 65, 0, 0.75f}, {Tile::kSmall, 11, 0, 0},
    {Tile::kWideDecode, 0, 0, 1},  // only where the narrower tile would read short lines, or few bytes for its work
    {Tile::kDecode, 0, 0, 0},
};

bool can_run(Tile tile, const Problem& problem, const GemmOptions& options, const DeviceInfo& device) {
  if (!shape_of(tile).hopper) {
    return sm80::is_built(tile, size_of(problem.dtype), sm80::precision_of(problem, options), problem.outer());
  }
  // Nothing promises that wgmma rounds as the mma.sync of a small batch does.
  return device.hopper && !options.batch_invariant && sm90::takes(problem) && sm90::is_built(tile, problem.outer());
}

}  // namespace

Tile choose_tile(const Problem& problem, const GemmOptions& options, const DeviceInfo& device) {
  if (options.tile != Tile::kAutomatic) {
    if (shape_of(options.tile).hopper && !device.hopper) {
      fail("tile '", shape_of(options.tile).name, "' needs an sm_90 card and a build that includes it");
    }
    if (can_run(options.tile, problem, options, device)) return options.tile;
  }

  const Groups& groups = problem.groups;
  const int active = problem.outer() ? groups.num_experts : std::clamp(groups.num_rows, 1, groups.num_experts);
  const int group = ceil_div(groups.num_rows, active);
  const int rows = problem.outer() ? problem.a.width : problem.few_tokens ? 1 : group;
  const int depth = problem.outer() ? group : problem.a.width;
  for (const auto& choice : kChoices) {
    const TileShape& shape = shape_of(choice.tile);
    const float tiles = float(active) * ceil_div(rows, shape.rows) * ceil_div(problem.columns(), shape.columns);
    bool fits = rows >= choice.rows && depth >= choice.depth && tiles >= choice.waves * device.multiprocessors;
    if (choice.tile == Tile::kCooperative) {
      fits = problem.outer() || (fits && problem.epilogue != Epilogue::kActivationGradient);
    }
    if (choice.tile == Tile::kWideDecode) fits &= problem.weights.transposed || problem.weights.scales;
    if (fits && can_run(choice.tile, problem, options, device)) return choice.tile;
  }
  return Tile::kSmall;
}

}  // namespace moe::gemm

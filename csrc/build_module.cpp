// The one part of the extension that links Python: facts about the build, which are not operators.
#include <pybind11/pybind11.h>

#include "common/build.h"
#include "common/tiles.h"

PYBIND11_MODULE(_build, module) {
  const moe::BuildInfo info = moe::build_info();
  module.attr("cuda_version") = info.cuda_version;
  module.attr("cuda_architectures") = info.cuda_architectures;
  module.attr("cpu_level") = info.cpu_level;
  pybind11::list tiles;
  for (const moe::TileShape& tile : moe::kTileShapes) tiles.append(tile.name);
  module.attr("tiles") = tiles;
}

// The CUDA GEMM's tiles. cuda/gemm/tile_choice.cu picks among them; a caller can force one by name.
#pragma once

namespace moe {

enum class Tile { kCooperative, kPingPong, kWide, kSquare, kSmall, kWideDecode, kDecode, kAutomatic };

struct TileShape {
  const char* name;
  bool hopper;  // TMA and wgmma, else cp.async and mma.sync
  int rows, columns;
  int depth_bytes;               // of one pipeline stage, along the reduction
  int warps_down, warps_across;  // that share a tile
  int stages;                    // on Hopper, as many as fit
};

// In the order of Tile. The mma.sync tiles fit the 99 KB of shared memory of sm_86 and sm_89, most of them twice.
inline constexpr TileShape kTileShapes[] = {
    {"sm90_cooperative_128x256", true, 128, 256, 128, 8, 1, 0},
    {"sm90_pingpong_128x128", true, 128, 128, 128, 4, 1, 0},
    {"sm80_128x256", false, 128, 256, 64, 2, 4, 4},
    {"sm80_128x128", false, 128, 128, 64, 2, 2, 3},
    {"sm80_64x64", false, 64, 64, 128, 1, 4, 3},
    {"sm80_16x64", false, 16, 64, 256, 1, 4, 4},
    {"sm80_16x32", false, 16, 32, 256, 1, 4, 4},
};

constexpr const TileShape& shape_of(Tile tile) { return kTileShapes[static_cast<int>(tile)]; }

constexpr bool is_for_decode(Tile tile) { return tile == Tile::kWideDecode || tile == Tile::kDecode; }

}  // namespace moe

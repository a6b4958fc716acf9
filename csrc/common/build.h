#pragma once

namespace moe {

struct BuildInfo {
  const char* cuda_version;        // empty in a CPU-only build
  const char* cuda_architectures;  // separated by spaces
  const char* cpu_level;           // the one chosen for this processor
};

[[gnu::visibility("default")]] BuildInfo build_info();

}  // namespace moe

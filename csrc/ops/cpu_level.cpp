#include "ops/cpu_level.h"

#include <cstdlib>
#include <string_view>

namespace moe {
namespace {

CpuLevel widest_allowed() {
#ifdef MOE_WITH_AVX
  const char* const setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view ceiling = setting ? setting : "";
  if (ceiling != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 && ceiling != "avx2" ? CpuLevel::kAvx512 : CpuLevel::kAvx2;
  }
#endif
  return CpuLevel::kBaseline;
}

}  // namespace

CpuLevel cpu_level() {
  static const CpuLevel level = widest_allowed();
  return level;
}

const char* name_of(CpuLevel level) {
  return level == CpuLevel::kAvx512 ? "avx512" : level == CpuLevel::kAvx2 ? "avx2" : "baseline";
}

}  // namespace moe

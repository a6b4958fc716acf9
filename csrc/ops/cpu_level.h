// Which build of the CPU kernels this process runs.
#pragma once

namespace moe {

enum class CpuLevel { kBaseline, kAvx2, kAvx512 };

// The widest that the processor has. ATEN_CPU_CAPABILITY, "default" or "avx2", lowers it as it does for torch's
// kernels.
CpuLevel cpu_level();

const char* name_of(CpuLevel level);

}  // namespace moe

#include "common/experts.h"

#include "cpu/vec.h"

namespace moe {
void run(const GroupedGemmParams&, Cpu) { fail("not written yet"); }
void run(const GroupedOuterParams&, Cpu) { fail("not written yet"); }
void run(const GroupedSumParams&, Cpu) { fail("not written yet"); }
void run(const ExpertsForwardParams&, Cpu) { fail("not written yet"); }
void run(const ExpertsBackwardParams&, Cpu) { fail("not written yet"); }
}  // namespace moe

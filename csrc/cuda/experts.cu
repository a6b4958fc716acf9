#include "common/experts.h"

namespace moe {
void run(const GroupedGemmParams&, Cuda) { fail("not written yet"); }
void run(const GroupedOuterParams&, Cuda) { fail("not written yet"); }
void run(const GroupedSumParams&, Cuda) { fail("not written yet"); }
void run(const ExpertsForwardParams&, Cuda) { fail("not written yet"); }
void run(const ExpertsBackwardParams&, Cuda) { fail("not written yet"); }
}  // namespace moe

#pragma once

#include "common/plan.h"

namespace moe {

// Decides every slot under kPrefix or a keyed priority, without rerouting or normalising.
void select_slots(const DropParams& params, Cuda target);

}  // namespace moe

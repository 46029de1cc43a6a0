// Weighted sums of the gradients, with weights that the caller gives.
#pragma once

#include "../operands.h"

namespace floodingx::cpu {

void mix(const Operands& operands, Mixture mixture);

}  // namespace floodingx::cpu

// Which of the compiled kernels this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace inferry {

// Fastest first. The portable kernels are always the last.
const std::vector<const Kernels*>& runnable_kernels();

// The error number with which the system refused this process the CPU's AMX, or else 0.
int amx_refusal();

}  // namespace inferry

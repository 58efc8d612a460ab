// Which of the compiled kernels this CPU can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace inferry {

// Fastest first. The portable kernels are always the last.
const std::vector<const Kernels*>& runnable_kernels();

}  // namespace inferry

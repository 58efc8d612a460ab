#pragma once

#include <stdexcept>

namespace inferry {

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

}  // namespace inferry

#pragma once

#include <stdexcept>

namespace specrouter {

// Checks a value that came from Python, where a failure is a ValueError.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

}  // namespace specrouter

#pragma once

#include <cfenv>

namespace specrouter {

// While one lives, its thread rounds to nearest and keeps denormals. A host program may have set
// another mode on some threads, and a row's bits would then depend on which of them computed it.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&previous_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&previous_); }

 private:
  std::fenv_t previous_;
};

}  // namespace specrouter

#include "pass.h"

#include <algorithm>

namespace specrouter {

bool Pass::fits(const Shared& matrix, size_t outputs, size_t inputs) const {
  return matrix && matrix->cpu() == &cpu && size_t(matrix->outputs()) == outputs &&
         size_t(matrix->inputs()) == inputs;
}

bool Pass::fits(const Stack& stack, size_t outputs) const {
  for (const Shared& matrix : stack) {
    if (!matrix || !fits(matrix, matrix->outputs(), width)) return false;
    outputs -= matrix->outputs();
  }
  return outputs == 0;
}

void Pass::keep_wanted_rows(float* other, size_t stride) {
  int kept = 0;
  for (int row = 0; row < count(); ++row) {
    if (!rows[row].wanted) continue;
    if (kept != row) {
      std::copy_n(stream(row), width, stream(kept));
      std::copy_n(other + row * stride, stride, other + kept * stride);
      rows[kept] = rows[row];
    }
    ++kept;
  }
  rows.resize(kept);
}

const float* Pass::normalised(const float* row, const Gains& gains, float* out) const {
  if (gains.empty()) return row;
  cpu.kernels.normalise(row, gains.data(), int(gains.size()), epsilon, out);
  return out;
}

// Each matrix writes over the padding of the one before.
void Pass::project_stream(const Stack& stack, const Gains& norm, float* out, size_t stride) {
  float* scratch = per_thread.reserve<float>(cpu.threads.count() * width);
  for (const Shared& matrix : stack) {
    project(*matrix, out, stride, false, [&](int row, int thread) {
      return normalised(stream(row), norm, scratch + thread * width);
    });
    if (out) out += matrix->outputs();
  }
}

}  // namespace specrouter

#include "pass.h"

#include <algorithm>
#include <cmath>

namespace specrouter {
namespace {

void check(const Span& span, const Stores& stores, bool windowed, bool recurrent) {
  auto within = [](const std::vector<int>& values, int least, size_t end) {
    return std::ranges::all_of(values, [&](int v) { return v >= least && v < ptrdiff_t(end); });
  };
  size_t rows = span.tokens.size();
  require(span.positions.size() == rows && span.slots.size() == rows,
          "a span needs one position and one slot per token");
  require(span.wanted >= 0 && size_t(span.wanted) <= rows, "more rows are wanted than were given");
  require(span.reach >= 0, "a span's reach is negative");
  require(within(span.pages, 0, stores.global->pages) && span.fork < stores.global->pages,
          "a page is outside the KV store");
  require(within(span.slots, 0, size_t(stores.global->pages) * kPageSize),
          "a slot is outside the KV store");
  require(within(span.positions, 0, span.pages.size() * kPageSize), "a position is past its pages");
  if (!windowed && !recurrent) return;

  const Local& local = span.local;
  require(within(local.pages, -1, stores.local->pages) && local.fork < stores.local->pages,
          "a local page is outside the KV store");
  require(within(span.positions, 0, local.pages.size() * kPageSize),
          "a position is past its local pages");
  if (!recurrent || !rows) return;
  require(within({local.state, local.into}, -1, stores.states->pages),
          "a state is outside the store");
  require(std::ranges::adjacent_find(span.positions, [](int a, int b) { return b != a + 1; }) ==
              span.positions.end(),
          "a recurrent model's positions must follow one another");
  require(
      local.base >= 0 && local.base <= span.positions.front() && (local.state >= 0 || !local.base),
      "a span starts before its state");
  require(local.into < 0 || (local.into != local.state && local.until > local.base &&
                             local.until <= span.positions.back() + 1),
          "a state must end within its span, into another place");
}

}  // namespace

void Pass::begin(const std::vector<Span>& spans, bool windowed, bool recurrent) {
  rows.clear();
  for (const Span& span : spans) {
    check(span, stores, windowed, recurrent);
    for (int i = 0, size = int(span.tokens.size()); i < size; ++i) {
      rows.push_back({&span, count(), span.tokens[i], span.positions[i], span.slots[i],
                      i >= size - span.wanted, i == 0});
    }
  }
  angles.resize(ropes.size());
  size_t frequencies = 0;
  for (size_t r = 0; r < ropes.size(); ++r) {
    angles[r].reserve<float>(count() * 2 * ropes[r].frequencies.size());
    frequencies += ropes[r].frequencies.size();
  }
  for_each_row("angles", 32 * frequencies, [&](int row) {
    for (size_t r = 0; r < ropes.size(); ++r) {
      size_t half = ropes[r].frequencies.size();
      float* rotation = angles[r].data<float>() + row * 2 * half;
      for (size_t i = 0; i < half; ++i) {
        float angle = float(rows[row].position + lead) * ropes[r].frequencies[i];
        rotation[i] = ropes[r].amplitude * std::cos(angle);
        rotation[half + i] = ropes[r].amplitude * std::sin(angle);
      }
    }
  });
}

bool Pass::fits(const Shared& matrix, size_t outputs, size_t inputs) const {
  return matrix && matrix->cpu() == &cpu && size_t(matrix->outputs()) == outputs &&
         size_t(matrix->inputs()) == inputs;
}

bool Pass::fits(const Stack& stack, size_t outputs, size_t inputs) const {
  for (const Shared& matrix : stack) {
    if (!matrix || !fits(matrix, matrix->outputs(), inputs)) return false;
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

const float* Pass::normalised_stream(const Gains& norm) {
  if (norm.empty()) return stream(0);
  float* out = normed.reserve<float>(count() * width);
  for_each_row("norm", width, [&](int row) { normalised(stream(row), norm, out + row * width); });
  return out;
}

// Each matrix writes over the padding of the one before.
void Pass::project_stream(const Stack& stack, const Gains& norm, float* out, size_t stride) {
  const float* values = normalised_stream(norm);
  for (const Shared& matrix : stack) {
    project(*matrix, values, width, out, stride, false);
    if (out) out += matrix->outputs();
  }
}

}  // namespace specrouter

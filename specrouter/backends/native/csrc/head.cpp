#include "head.h"

#include <algorithm>

namespace specrouter {
namespace {

// For each panel of the head, whether this span needs it.
std::vector<bool> needs(const Span& span, const Matrix& head, int frequent) {
  // Text with this many rare tokens is in a language that the frequent ones do not cover.
  auto rare = std::ranges::count_if(span.text, [&](int token) { return token >= frequent; });
  std::vector<bool> needed(head.panels(), 4 * size_t(rare) >= span.text.size());
  int size = head.panel_outputs();
  for (int p = 0; p < head.panels() && p * size < frequent; ++p) needed[p] = true;
  for (int token : span.text) {
    if (token >= 0 && token < head.outputs()) needed[token / size] = true;
  }
  return needed;
}

}  // namespace

void score(Pass& pass, const Matrix& head, const Gains& norm, float cap, int frequent, float never,
           float* logits) {
  int rows = pass.count(), size = head.panel_outputs();
  size_t stride = head.padded_outputs();
  std::vector<std::vector<bool>> needed;  // [row][panel]
  for (const Row& row : pass.rows) needed.push_back(needs(*row.span, head, frequent));
  std::vector<int> panels;
  for (int p = 0; p < head.panels(); ++p) {
    if (std::ranges::any_of(needed, [&](const auto& own) { return own[p]; })) panels.push_back(p);
  }

  float* scratch = pass.per_thread.reserve<float>(pass.cpu.threads.count() * pass.width);
  std::byte* encoded = pass.encoded.reserve<std::byte>(head.encoded_bytes(rows));
  pass.cpu.threads.for_each(rows, [&](int row, int thread) {
    float* spare = scratch + thread * pass.width;
    head.encode(pass.normalised(pass.stream(row), norm, spare), row, rows, encoded);
  });
  pass.cpu.threads.for_each(int(panels.size()), [&](int index, int) {
    head.multiply_panel(panels[index], encoded, rows, logits, stride, false);
  });
  pass.cpu.threads.for_each(rows, [&](int row, int) {
    for (int p = 0; p < head.panels(); ++p) {
      float* own = logits + row * stride + p * size;
      if (!needed[row][p]) {
        std::fill_n(own, size, never);
      } else if (cap) {
        pass.cpu.kernels.soft_cap(own, size, cap);
      }
    }
  });
}

}  // namespace specrouter

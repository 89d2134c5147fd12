#include "logits.h"

#include <algorithm>

namespace specrouter {
namespace {

// For each panel of the LM head, whether this span needs it.
std::vector<bool> needs(const Span& span, const Matrix& lm_head, int frequent) {
  // Text with this many rare tokens is in a language that the frequent ones do not cover.
  auto rare = std::ranges::count_if(span.text, [&](int token) { return token >= frequent; });
  std::vector<bool> needed(lm_head.panels(), 4 * size_t(rare) >= span.text.size());
  int size = lm_head.panel_outputs();
  for (int p = 0; p < lm_head.panels() && p * size < frequent; ++p) needed[p] = true;
  for (int token : span.text) {
    if (token >= 0 && token < lm_head.outputs()) needed[token / size] = true;
  }
  return needed;
}

}  // namespace

void compute_logits(Pass& pass, const Matrix& lm_head, const Gains& norm, float cap, int frequent,
                    float never, float* logits) {
  int rows = pass.count(), size = lm_head.panel_outputs();
  size_t stride = lm_head.padded_outputs();
  std::vector<std::vector<bool>> needed;  // [row][panel]
  for (const Row& row : pass.rows) needed.push_back(needs(*row.span, lm_head, frequent));
  std::vector<int> panels;
  for (int p = 0; p < lm_head.panels(); ++p) {
    if (std::ranges::any_of(needed, [&](const auto& flags) { return flags[p]; }))
      panels.push_back(p);
  }

  float* scratch = pass.per_thread.reserve<float>(pass.cpu.threads.count() * pass.width);
  std::byte* encoded = pass.encoded.reserve<std::byte>(lm_head.encoded_bytes(rows));
  pass.cpu.threads.for_each(rows, [&](int row, int thread) {
    float* spare = scratch + thread * pass.width;
    lm_head.encode(pass.normalised(pass.stream(row), norm, spare), row, rows, encoded);
  });
  pass.cpu.threads.for_each(int(panels.size()), [&](int index, int) {
    lm_head.multiply_panel(panels[index], encoded, rows, logits, stride, false);
  });
  pass.cpu.threads.for_each(rows, [&](int row, int) {
    for (int p = 0; p < lm_head.panels(); ++p) {
      float* panel = logits + row * stride + p * size;
      if (!needed[row][p]) {
        std::fill_n(panel, size, never);
      } else if (cap) {
        pass.cpu.kernels.soft_cap(panel, size, cap);
      }
    }
  });
}

}  // namespace specrouter

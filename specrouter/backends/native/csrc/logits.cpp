#include "logits.h"

#include <algorithm>
#include <functional>

namespace specrouter {
namespace {

// For each panel of the LM head, whether this span needs it.
std::vector<uint8_t> needs(const Span& span, const Matrix& lm_head, int frequent) {
  // Text with this many rare tokens is in a language that the frequent ones do not cover.
  auto rare = std::ranges::count_if(span.text, [&](int token) { return token >= frequent; });
  std::vector<uint8_t> needed(lm_head.panels(), 4 * size_t(rare) >= span.text.size());
  int size = lm_head.panel_outputs();
  std::fill_n(needed.begin(), std::clamp((frequent - 1) / size + 1, 0, lm_head.panels()), true);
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
  std::vector<std::vector<uint8_t>> needed;  // [row][panel]
  std::vector<uint8_t> by_any(lm_head.panels());
  for (const Row& row : pass.rows) {
    needed.push_back(needs(*row.span, lm_head, frequent));
    std::ranges::transform(by_any, needed.back(), by_any.begin(), std::bit_or());
  }
  std::vector<int> panels;
  for (int p = 0; p < lm_head.panels(); ++p) {
    if (by_any[p]) panels.push_back(p);
  }

  std::byte* encoded = pass.encoded.reserve<std::byte>(lm_head.encoded_bytes(rows));
  lm_head.encode(pass.normalised_stream(norm), pass.width, rows, encoded);
  Loop loop{"logits", int(panels.size()), lm_head.cost(rows) / lm_head.panels() * panels.size()};
  pass.cpu.threads.for_each(loop, [&](int index, int) {
    lm_head.multiply_panel(panels[index], encoded, rows, logits, stride, false);
    for (int row = 0; cap && row < rows; ++row) {
      pass.cpu.kernels.soft_cap(logits + row * stride + panels[index] * size, size, cap);
    }
  });
  pass.for_each_row("never", stride / 8, [&](int row) {
    for (int p = 0; p < lm_head.panels(); ++p) {
      if (!needed[row][p]) std::fill_n(logits + row * stride + p * size, size, never);
    }
  });
}

}  // namespace specrouter

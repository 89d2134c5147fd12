#include "parts.h"
#include "replay.h"

namespace specrouter {
namespace {

// Its state is only the last few inputs.
Replay replay_of(const ShortConvolution& w, size_t width) {
  return {w.layer, int(w.convolution.size() / width), width, 0};
}

}  // namespace

void ShortConvolution::check(const Pass& pass) const {
  size_t width = pass.width;
  require(pass.fits(input, 3 * width, width) && pass.fits(output, width, width) &&
              convolution.size() % width == 0 && pass.fits(biases, width),
          "a layer's weights do not have the shapes of the model");
  replay_of(*this, width).check(pass);
}

void ShortConvolution::run(Pass& pass, Flow flow) const {
  size_t width = pass.width, stride = 3 * width + kWidestPanel;
  float* projected = pass.projected.reserve<float>(pass.count() * stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * width);
  pass.project_stream({input}, flow.norm, projected, stride);
  pass.for_each_row("gate", width, [&](int row) {
    float* gates = projected + row * stride;
    for (size_t i = 0; i < width; ++i) gates[i] *= gates[2 * width + i];
  });

  Replay replay = replay_of(*this, width);
  std::vector<Line> lines = replay.lines(pass, projected, stride);
  std::vector<const Visit*> visits(pass.count());
  for (const Line& line : lines) {
    for (const Visit& visit : line.visits) {
      if (visit.row >= 0) visits[visit.row] = &visit;
    }
  }
  pass.for_each_row("convolve", replay.taps * width, [&](int row) {
    Convolution c{visits[row]->inputs,
                  convolution.data(),
                  replay.taps,
                  int(width),
                  biases.empty() ? nullptr : biases.data(),
                  false};
    float* out = mixed + row * width;
    pass.cpu.kernels.convolve(c, 0, int(width), out);
    const float* gates = projected + row * stride + width;
    for (size_t i = 0; i < width; ++i) out[i] *= gates[i];
  });
  if (flow.last_state) pass.keep_wanted_rows(mixed, width);
  pass.project(*output, mixed, width, flow.out, width, flow.accumulate);
}

}  // namespace specrouter

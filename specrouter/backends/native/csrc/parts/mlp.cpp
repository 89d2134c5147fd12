#include <cmath>

#include "parts.h"

namespace specrouter {

bool Mlp::fits(const Pass& pass, size_t width) const {
  return down && pass.fits(down, width, down->inputs()) &&
         pass.fits(gate_up, hidden() + gated, width);
}

void Mlp::check(const Pass& pass) const {
  require(fits(pass, pass.width), "a layer's weights do not have the shapes of the model");
}

void Mlp::run(Pass& pass, Flow flow) const {
  int inner = down->inputs();
  size_t stride = size_t(2) * inner + (1 + gated) * kWidestPanel;
  float* projected = pass.projected.reserve<float>(pass.count() * stride);
  pass.project_stream(gate_up, flow.norm, projected, stride);
  auto activate = [&](int row, int first, int count) {
    float* gate = projected + row * stride + first;
    pass.cpu.kernels.gate(activation, gate, gate + inner, count, gate);
    if (!gated) return;
    float share = 1 / (1 + std::exp(-projected[row * stride + hidden()]));
    for (int i = 0; i < count; ++i) gate[i] *= share;
  };
  pass.project(*down, projected, stride, flow.out, pass.width, flow.accumulate, activate);
}

void LayerInput::check(const Pass& pass) const {
  require(output && pass.fits(output, pass.width, output->inputs()) &&
              pass.fits(gate, output->inputs(), pass.width) && layer >= 0 &&
              (layer + size_t(1)) * output->inputs() <= pass.layer_inputs,
          "a layer's own input does not have the shape of the model");
}

void LayerInput::run(Pass& pass, Flow flow) const {
  size_t size = output->inputs();
  float* gates = pass.projected.reserve<float>(pass.count() * size);
  pass.project_stream({gate}, flow.norm, gates, size);
  auto activate = [&](int row, int first, int count) {
    const float* inputs = pass.inputs.data<float>() + pass.rows[row].index * pass.layer_inputs;
    float* gated = gates + row * size + first;
    pass.cpu.kernels.gate(activation, gated, inputs + layer * size + first, count, gated);
  };
  pass.project(*output, gates, size, flow.out, pass.width, flow.accumulate, activate);
}

}  // namespace specrouter

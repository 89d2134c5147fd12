#include <algorithm>
#include <cmath>

#include "../half.h"
#include "parts.h"
#include "replay.h"

namespace specrouter {
namespace {

constexpr float kLengthEpsilon = 1e-6f;  // Added to the squared lengths of queries and keys.
constexpr float kFastestDecay = 60;      // Beyond this, states would hold slow denormals.

struct Sizes {
  const DeltaNet& w;
  const size_t keys = size_t(w.key_heads) * w.key_dim, values = size_t(w.heads) * w.dim;
  const size_t channels = 2 * keys + values;
  const size_t kept = (channels + 2 * size_t(w.heads) + 15) / 16 * 16;  // Of a row, in float16.
  const size_t matrix = size_t(w.key_dim) * w.dim;                      // One head's state.
  const int taps = int(w.convolution.size() / channels), group = w.heads / w.key_heads;
  const Replay replay{w.layer, taps, kept, w.heads * matrix};
};

struct Recurring : Sizes {
  Pass& pass;
  const size_t stride = values + kept + kWidestPanel;

  float* projected(int row) const { return pass.projected.data<float>() + row * stride; }
  float* matrices(int state) const { return replay.matrices(pass, state); }

  size_t visit_floats() const { return 2 * size_t(w.key_dim) + w.dim; }

  // Each visit's value for one head and, unless `out` has them already, its query and key.
  void convolve(const Line& line, int head, bool has_keys, const Gains& lengths, float* out) const {
    const Kernels& kernels = pass.cpu.kernels;
    for (const Visit& visit : line.visits) {
      Convolution c{visit.inputs, w.convolution.data(), taps, int(channels), nullptr, true};
      for (int side : {0, 1}) {
        float* vector = out + side * w.key_dim;
        if (has_keys || (side == 0 && visit.row < 0)) continue;
        kernels.convolve(c, int(side * keys) + head / group * w.key_dim, w.key_dim, vector);
        kernels.normalise(vector, &lengths[side * w.key_dim], w.key_dim, kLengthEpsilon / w.key_dim,
                          vector);
      }
      kernels.convolve(c, int(2 * keys) + head * w.dim, w.dim, out + 2 * w.key_dim);
      out += visit_floats();
    }
  }

  void recur(const Line& line, int head, const float* convolved, DeltaRow* rows, float* scratch,
             float* mixed) const {
    int place = w.tiled ? head % group * w.key_heads + head / group : head;
    int count = int(line.visits.size());
    for (int i = 0; i < count; ++i) {
      const Visit& visit = line.visits[i];
      const uint16_t* gates = visit.inputs[taps - 1] + channels + head;
      const float *query = convolved + i * visit_floats(), *key = query + w.key_dim;
      float step = from_half(gates[w.heads]) + w.decay_biases[head];
      step = step > 20 ? step : std::log1p(std::exp(step));
      rows[i] = {.query = visit.row < 0 ? key : query,
                 .key = key,
                 .value = key + w.key_dim,
                 .decay = std::exp(-std::min(w.decays[head] * step, kFastestDecay)),
                 .rate = 1 / (1 + std::exp(-from_half(gates[0]))),
                 .out = visit.row < 0 ? nullptr : mixed + visit.row * values + place * w.dim,
                 .kept = visit.kept,
                 .saved = visit.saved ? matrices(line.local->into) + head * matrix : nullptr};
    }
    const float* state =
        line.local->state < 0 ? nullptr : matrices(line.local->state) + head * matrix;
    pass.cpu.kernels.recur({state, rows, count, w.key_dim, w.dim, scratch});
    for (int i = 0; i < count; ++i) {
      if (!rows[i].out) continue;
      const float* gate = projected(line.visits[i].row) + head * w.dim;
      pass.normalised(rows[i].out, w.norm, rows[i].out);
      pass.cpu.kernels.gate(Activation::silu, gate, rows[i].out, w.dim, rows[i].out);
    }
  }

  void mix(float* mixed) const {
    std::vector<Line> lines = replay.lines(pass, projected(0) + values, stride);
    size_t most = 0, visits = 0, threads = pass.cpu.threads.count();
    for (const Line& line : lines) {
      most = std::max(most, line.visits.size());
      visits += line.visits.size();
    }
    // RMS norms with these gains give queries the length 1 / √key_dim, and keys the length 1.
    Gains lengths(w.key_dim, 1.0f / w.key_dim);
    lengths.resize(2 * w.key_dim, 1 / std::sqrt(float(w.key_dim)));
    std::vector<DeltaRow> rows(threads * most);
    size_t each = matrix + most * visit_floats();
    float* scratch = pass.per_thread.reserve<float>(threads * each);
    std::vector<int> last_keys(threads, -1);  // The line and key head that each thread last had.
    Loop loop{"recur", int(lines.size()) * w.heads, visits * w.heads * matrix * sizeof(float)};
    pass.cpu.threads.for_each(loop, [&](int task, int thread) {
      const Line& line = lines[task / w.heads];
      float* spare = scratch + thread * each;
      bool has_keys = std::exchange(last_keys[thread], task / group) == task / group;
      convolve(line, task % w.heads, has_keys, lengths, spare + matrix);
      recur(line, task % w.heads, spare + matrix, &rows[thread * most], spare, mixed);
    });
  }
};

}  // namespace

void DeltaNet::check(const Pass& pass) const {
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && key_dim > 0 && dim > 0 &&
              key_dim % 16 == 0 && dim % 16 == 0,
          "heads must be a multiple of 16 wide, and value heads a multiple of key heads");
  Sizes s{*this};
  require(pass.fits(output, pass.width, s.values) &&
              pass.fits(inputs, s.values + s.channels + 2 * size_t(heads), pass.width) &&
              convolution.size() == s.taps * s.channels && decays.size() == size_t(heads) &&
              decay_biases.size() == size_t(heads) && pass.fits(norm, dim),
          "a layer's weights do not have the shapes of the model");
  s.replay.check(pass);
}

void DeltaNet::run(Pass& pass, Flow flow) const {
  Recurring recurring{{*this}, pass};
  float* projected = pass.projected.reserve<float>(pass.count() * recurring.stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * recurring.values);
  pass.project_stream(inputs, flow.norm, projected, recurring.stride);
  recurring.mix(mixed);
  if (flow.last_state) pass.keep_wanted_rows(mixed, recurring.values);
  pass.project(*output, mixed, recurring.values, flow.out, pass.width, flow.accumulate);
}

}  // namespace specrouter

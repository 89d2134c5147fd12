// For one head, with S its state: S ← decay × S + key ⊗ (step × value), and out = Sᵀquery.
//
// S is worked out only at the end of each KV page. Within a page, a row reads that S once and
// attends to the page's earlier rows, so a replayed row costs next to nothing. Pages lie at fixed
// positions, so a row has the same bits however its text was cut into passes.
#include <algorithm>
#include <cmath>

#include "../half.h"
#include "parts.h"
#include "replay.h"

namespace specrouter {
namespace {

// A share of a value that is below this counts as none, or states would hold slow denormals.
float faded(float share) { return share < 1e-20f ? 0 : share; }

struct Sizes {
  const Mamba2& w;
  const size_t keys = size_t(w.groups) * w.key_dim, values = size_t(w.heads) * w.dim;
  const size_t channels = values + 2 * keys;
  const size_t matrix = size_t(w.key_dim) * w.dim;  // One head's state, as [key][value].
  const Replay replay{w.layer, int(w.convolution.size() / channels),
                      (channels + w.heads + 15) / 16 * 16, w.heads * matrix};
};

struct Scanning : Sizes {
  Pass& pass;
  const Kernels& kernels = pass.cpu.kernels;
  const size_t stride = values + replay.kept + kWidestPanel;

  float* projected(int row) const { return pass.projected.data<float>() + row * stride; }

  // One head along a line. `convolved` is [visit][channel].
  void scan(const Line& line, int head, const float* convolved, float* scratch,
            float* mixed) const {
    const Local& local = *line.local;
    const float* state =
        local.state < 0 ? nullptr : replay.matrices(pass, local.state) + head * matrix;
    // For each row of the page so far: its key, its step × value, and what is left of that.
    const float* page_keys[kPageSize];
    float *page_values = scratch + matrix, left[kPageSize], factors[kPageSize];
    float state_left = 1;
    for (const Visit& visit : line.visits) {
      int place = visit.position % kPageSize;
      const float* value = convolved + head * w.dim;
      page_keys[place] = convolved + values + head / (w.heads / w.groups) * w.key_dim;
      convolved += channels;
      float step = from_half(visit.inputs[replay.taps - 1][channels + head]) + w.step_biases[head];
      step = step > 20 ? step : std::log1p(std::exp(step));
      float decay = faded(std::exp(-w.decays[head] * step));
      for (int d = 0; d < w.dim; ++d) page_values[place * w.dim + d] = step * value[d];

      if (visit.row >= 0) {
        const float* query = page_keys[place] + keys;
        float* out = mixed + visit.row * values + head * w.dim;
        for (int i = 0; i <= place; ++i) {
          float share = i < place ? faded(left[i] * decay) : 1;
          factors[i] = share * kernels.dot(page_keys[i], query, w.key_dim);
        }
        kernels.combine({nullptr, 0, query, state, state ? w.key_dim : 0, w.dim}, out);
        kernels.combine({out, faded(state_left * decay), factors, page_values, place + 1, w.dim},
                        out);
        kernels.combine({out, 1, &w.skips[head], value, 1, w.dim}, out);
        kernels.gate(Activation::silu, projected(visit.row) + head * w.dim, out, w.dim, out);
      }
      if (!visit.kept) continue;
      for (int i = 0; i < place; ++i) left[i] = faded(left[i] * decay);
      left[place] = 1;
      state_left = faded(state_left * decay);
      if (place + 1 < kPageSize) continue;

      float* next = visit.saved ? replay.matrices(pass, local.into) + head * matrix : scratch;
      for (int k = 0; k < w.key_dim; ++k) {
        for (int i = 0; i < kPageSize; ++i) factors[i] = left[i] * page_keys[i][k];
        const float* before = state ? state + k * w.dim : nullptr;
        kernels.combine({before, state_left, factors, page_values, kPageSize, w.dim},
                        next + k * w.dim);
      }
      state = next;
      state_left = 1;
    }
  }

  void mix(float* mixed) const {
    std::vector<Line> lines = replay.lines(pass, projected(0) + values, stride);
    std::vector<const Visit*> visits;
    std::vector<size_t> firsts;
    for (const Line& line : lines) {
      const Local& local = *line.local;
      require(local.base % kPageSize == 0 && (local.into < 0 || local.until % kPageSize == 0),
              "a state must lie at the end of a page");
      firsts.push_back(visits.size());
      for (const Visit& visit : line.visits) visits.push_back(&visit);
    }
    Threads& threads = pass.cpu.threads;
    float* convolved = pass.partials.reserve<float>(visits.size() * channels);
    threads.for_each(
        {"convolve", int(visits.size()), 16 * visits.size() * channels}, [&](int i, int) {
          const float* biases = w.biases.empty() ? nullptr : w.biases.data();
          Convolution c{
              visits[i]->inputs, w.convolution.data(), replay.taps, int(channels), biases, true};
          kernels.convolve(c, 0, int(channels), convolved + i * channels);
        });

    size_t each = matrix + kPageSize * w.dim;
    float* scratch = pass.per_thread.reserve<float>(threads.count() * each);
    Loop loop{"scan", int(lines.size()) * w.heads,
              pass.count() * replay.matrix_floats * sizeof(float)};
    threads.for_each(loop, [&](int task, int thread) {
      int line = task / w.heads;
      scan(lines[line], task % w.heads, convolved + firsts[line] * channels,
           scratch + thread * each, mixed);
    });
  }

  void normalise(float* mixed) const {
    pass.for_each_row("norm", values, [&](int row) {
      for (size_t size = values / w.groups, first = 0; first < values; first += size) {
        float* group = mixed + row * values + first;
        kernels.normalise(group, &w.norm[first], int(size), pass.epsilon, group);
      }
    });
  }
};

}  // namespace

void Mamba2::check(const Pass& pass) const {
  require(groups > 0 && heads > 0 && heads % groups == 0 && key_dim > 0 && dim > 0 &&
              key_dim % 16 == 0 && dim % 16 == 0,
          "heads and their states must be a multiple of 16 wide, and heads a multiple of groups");
  Sizes s{*this};
  size_t count = heads;
  require(pass.fits(input, s.values + s.channels + count, pass.width) &&
              pass.fits(output, pass.width, s.values) && convolution.size() % s.channels == 0 &&
              pass.fits(biases, s.channels) && decays.size() == count &&
              step_biases.size() == count && skips.size() == count && norm.size() == s.values,
          "a layer's weights do not have the shapes of the model");
  s.replay.check(pass);
}

void Mamba2::run(Pass& pass, Flow flow) const {
  Scanning scanning{{*this}, pass};
  float* projected = pass.projected.reserve<float>(pass.count() * scanning.stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * scanning.values);
  pass.project_stream({input}, flow.norm, projected, scanning.stride);
  scanning.mix(mixed);
  if (flow.last_state) pass.keep_wanted_rows(mixed, scanning.values);
  scanning.normalise(mixed);
  pass.project(*output, mixed, scanning.values, flow.out, pass.width, flow.accumulate);
}

}  // namespace specrouter

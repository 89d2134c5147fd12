// A state cannot forget a row. So it stays at `local.base`, which no rollback passes, and the local
// pages keep the inputs of the rows after it. Each pass replays those, and then its own.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "../half.h"
#include "parts.h"

namespace specrouter {
namespace {

constexpr int kMostTaps = 16;
constexpr float kLengthEpsilon = 1e-6f;  // Added to the squared lengths of queries and keys.
constexpr float kFastestDecay = 60;      // Beyond this, states would hold slow denormals.

struct Sizes {
  const DeltaNet& w;
  const size_t keys = size_t(w.key_heads) * w.key_dim, values = size_t(w.heads) * w.dim;
  const size_t channels = 2 * keys + values;
  const size_t kept = (channels + 2 * size_t(w.heads) + 15) / 16 * 16;  // Of a row, in float16.
  const size_t matrix = size_t(w.key_dim) * w.dim;                      // One head's state.
  const int taps = int(w.convolution.size() / channels), group = w.heads / w.key_heads;
};

// A row as the recurrence meets it.
struct Visit {
  const uint16_t* inputs[kMostTaps];  // Its own are the last.
  int row;                            // In the pass, or -1 if it is replayed.
  bool kept, saved;
};

// A span, with the forks from it.
struct Line {
  const Local* local;
  std::vector<Visit> visits;
};

struct Recurring : Sizes {
  Pass& pass;
  const size_t stride = values + kept + kWidestPanel;

  float* projected(int row) const { return pass.projected.data<float>() + row * stride; }
  uint16_t* halved(int row) const { return pass.spare.data<uint16_t>() + row * kept; }
  uint16_t* journal(const Local& local, int position) const {
    int page = local.pages[position / kPageSize];
    return pass.stores.local->at<uint16_t>(page, w.layer) + position % kPageSize * kept;
  }
  // A state is each head's matrix, and then the inputs that the convolution still needs.
  float* matrices(int state) const { return pass.stores.states->at<float>(state, w.layer); }
  uint16_t* tail(int state) const {
    return pass.stores.states->at<uint16_t>(state, w.layer) + 2 * w.heads * matrix;
  }

  void record() const {
    pass.spare.reserve<uint16_t>(pass.count() * kept);
    pass.for_each_row("journal", kept, [&](int index) {
      const Row& row = pass.rows[index];
      pass.cpu.kernels.halve(projected(index) + values, int(kept), halved(index));
      if (row.span->local.pages[row.position / kPageSize] < 0) return;
      std::copy_n(halved(index), kept, journal(row.span->local, row.position));
    });
    for (const Row& row : pass.rows) {
      if (!row.first || row.span->local.fork < 0) continue;
      int offset = row.position % kPageSize;
      std::memmove(journal(row.span->local, row.position - offset),
                   pass.stores.local->at(row.span->local.fork, w.layer),
                   offset * kept * sizeof(uint16_t));
    }
  }

  // The line that starts at row `next`, which then moves past it.
  Line line_from(int& next) const {
    const Span& span = *pass.rows[next].span;
    const Local& local = span.local;
    int first = next, start = span.positions.front(), end = span.positions.back() + 1;
    auto forks = [&](const Row& row) {
      return row.span->fork >= 0 && row.span->tokens.size() == 1 && span.fork < 0 &&
             row.position >= start && row.position <= end;
    };
    for (next += end - start; next < pass.count() && forks(pass.rows[next]);) ++next;

    // State -1 is never written, so its tail is the zeros that come before a text.
    auto inputs_at = [&](int position) -> const uint16_t* {
      if (position >= start) return halved(first + position - start);
      if (position >= local.base) return journal(local, position);
      return tail(local.state) + (position - local.base + taps - 1) * kept;
    };
    Line line{&local, {}};
    auto visit = [&](int position, int row, bool stays) {
      Visit made{{}, row, stays, stays && local.into >= 0 && position + 1 == local.until};
      for (int i = 0; i < taps - 1; ++i) made.inputs[i] = inputs_at(position - taps + 1 + i);
      made.inputs[taps - 1] = row < 0 ? inputs_at(position) : halved(row);
      for (int i = 1; i < taps && made.saved; ++i) {
        std::copy_n(made.inputs[i], kept, tail(local.into) + (i - 1) * kept);
      }
      line.visits.push_back(made);
    };
    for (int position = local.base; position <= end; ++position) {
      for (int row = first + end - start; row < next; ++row) {
        if (pass.rows[row].position == position) visit(position, row, false);
      }
      if (position < end) visit(position, position < start ? -1 : first + position - start, true);
    }
    line.visits.back().kept = line.visits.back().saved;  // Nothing else would read that state.
    return line;
  }

  size_t visit_floats() const { return 2 * size_t(w.key_dim) + w.dim; }

  // Each visit's value for one head and, unless `out` has them already, its query and key.
  void convolve(const Line& line, int head, bool has_keys, const Gains& lengths, float* out) const {
    const Kernels& kernels = pass.cpu.kernels;
    for (const Visit& visit : line.visits) {
      Convolution c{visit.inputs, w.convolution.data(), taps, int(channels)};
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
    std::vector<Line> lines;
    size_t most = 0, visits = 0, threads = pass.cpu.threads.count();
    for (int next = 0; next < pass.count();) {
      most = std::max(most, lines.emplace_back(line_from(next)).visits.size());
      visits += lines.back().visits.size();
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
              pass.fits(inputs, s.values + s.channels + 2 * size_t(heads)) && s.taps > 0 &&
              s.taps <= kMostTaps && convolution.size() == s.taps * s.channels &&
              decays.size() == size_t(heads) && decay_biases.size() == size_t(heads) &&
              pass.fits(norm, dim),
          "a layer's weights do not have the shapes of the model");
  size_t row_bytes = s.kept * sizeof(uint16_t), matrix_bytes = s.matrix * sizeof(float);
  require(pass.stores.local->holds(layer, kPageSize * row_bytes) &&
              pass.stores.states->holds(layer, heads * matrix_bytes + (s.taps - 1) * row_bytes),
          "a layer does not fit its store of states");
}

void DeltaNet::run(Pass& pass, Flow flow) const {
  Recurring recurring{{*this}, pass};
  float* projected = pass.projected.reserve<float>(pass.count() * recurring.stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * recurring.values);
  pass.project_stream(inputs, flow.norm, projected, recurring.stride);
  recurring.record();
  recurring.mix(mixed);
  if (flow.last_state) pass.keep_wanted_rows(mixed, recurring.values);
  pass.project(*output, mixed, recurring.values, flow.out, pass.width, flow.accumulate);
}

}  // namespace specrouter

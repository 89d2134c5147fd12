#include "replay.h"

#include <algorithm>
#include <cstring>

namespace specrouter {
namespace {

struct Journal : Replay {
  Pass& pass;

  uint16_t* halved(int row) const { return pass.spare.data<uint16_t>() + row * kept; }
  uint16_t* journal(const Local& local, int position) const {
    int page = local.pages[position / kPageSize];
    return pass.stores.local->at<uint16_t>(page, layer) + position % kPageSize * kept;
  }
  uint16_t* tail(int state) const {
    return pass.stores.states->at<uint16_t>(state, layer) + 2 * matrix_floats;
  }

  void record(const float* inputs, size_t stride) const {
    pass.spare.reserve<uint16_t>(pass.count() * kept);
    pass.for_each_row("journal", kept, [&](int index) {
      const Row& row = pass.rows[index];
      pass.cpu.kernels.halve(inputs + index * stride, int(kept), halved(index));
      if (row.span->local.pages[row.position / kPageSize] < 0) return;
      std::copy_n(halved(index), kept, journal(row.span->local, row.position));
    });
    for (const Row& row : pass.rows) {
      if (!row.first || row.span->local.fork < 0) continue;
      int offset = row.position % kPageSize;
      std::memmove(journal(row.span->local, row.position - offset),
                   pass.stores.local->at(row.span->local.fork, layer),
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
      Visit made{{}, position, row, stays, stays && local.into >= 0 && position + 1 == local.until};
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
};

}  // namespace

void Replay::check(const Pass& pass) const {
  require(taps > 0 && taps <= kMostTaps, "a convolution has an impossible length");
  size_t row_bytes = kept * sizeof(uint16_t), matrix_bytes = matrix_floats * sizeof(float);
  require(pass.stores.local->holds(layer, kPageSize * row_bytes) &&
              pass.stores.states->holds(layer, matrix_bytes + (taps - 1) * row_bytes),
          "a layer does not fit its store of states");
}

std::vector<Line> Replay::lines(Pass& pass, const float* inputs, size_t stride) const {
  Journal journal{*this, pass};
  journal.record(inputs, stride);
  std::vector<Line> found;
  for (int next = 0; next < pass.count();) found.push_back(journal.line_from(next));
  return found;
}

}  // namespace specrouter

// How every recurrent part rolls back.
//
// A state cannot forget a row. So it stays at `local.base`, which no rollback passes, and the local
// pages keep the inputs of the rows after it. Each pass replays those, and then its own.
#pragma once

#include "../pass.h"

namespace specrouter {

constexpr int kMostTaps = 16;

// A row as the recurrence meets it.
struct Visit {
  const uint16_t* inputs[kMostTaps];  // Those that its convolution reads. Its own are the last.
  int position;
  int row;     // In the pass, or -1 if it is replayed.
  bool kept;   // Whether later visits go on from it.
  bool saved;  // Whether the state after it is to be written to `local.into`.
};

// A span, with the forks from it. A fork comes just before the row that it stands in for.
struct Line {
  const Local* local;
  std::vector<Visit> visits;
};

// What one layer keeps. A state is its matrices, and then the inputs that the convolution needs.
struct Replay {
  int layer, taps;
  size_t kept;           // Of a row, in float16.
  size_t matrix_floats;  // Of all heads.

  void check(const Pass& pass) const;

  // Keeps the pass's inputs, given as [row][stride], and lists what the recurrence is to visit. It
  // saves each state's inputs itself. The visits last until `pass.spare` is next used.
  std::vector<Line> lines(Pass& pass, const float* inputs, size_t stride) const;

  float* matrices(const Pass& pass, int state) const {
    return pass.stores.states->at<float>(state, layer);
  }
};

}  // namespace specrouter

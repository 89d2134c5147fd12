#include <algorithm>
#include <cmath>
#include <cstring>

#include "parts.h"

namespace specrouter {
namespace {

struct Attending {
  const SelfAttention& w;
  Pass& pass;
  const KvStore& store = w.window ? *pass.stores.near : *pass.stores.far;
  const int group = w.heads / w.kv_heads;
  const size_t query_size = size_t(1 + w.gated) * w.dim, head_size = size_t(2) * kPageSize * w.dim;
  const size_t outputs = w.heads * query_size + size_t(w.made) * w.kv_heads * w.dim;
  const size_t stride = outputs + kWidestPanel, mixed_width = size_t(w.heads) * w.dim;

  const std::vector<int>& pages(const Span& span) const {
    return w.window ? span.near.pages : span.pages;
  }
  uint16_t* head_at(int page, int head) const { return store.at(page, w.layer) + head * head_size; }
  float* query(int row, int head) const {
    return pass.projected.data<float>() + row * stride + head * query_size;
  }

  void turn(float* values, const Gains& norm, const Row& row) const {
    pass.normalised(values, norm, values);
    if (w.rope < 0) return;
    size_t half = pass.ropes[w.rope].frequencies.size();
    const float* cosines = pass.angles[w.rope].data<float>() + row.index * 2 * half;
    pass.cpu.kernels.rotate(values, cosines, cosines + half, int(2 * half));
  }

  void write(int index, int head, float* spare) const {
    const Row& row = pass.rows[index];
    float* key = query(index, w.heads) + head * w.dim;
    if (w.made == 1) std::copy_n(key, w.dim, spare);
    float* value = w.made == 1 ? spare : key + w.kv_heads * w.dim;
    pass.normalised(value, w.value_norm, value);
    turn(key, w.key_norm, row);
    int page = w.window ? pages(*row.span)[row.position / kPageSize] : row.slot / kPageSize;
    int fork = w.window ? row.span->near.fork : row.span->fork;
    if (row.first && fork >= 0) {
      std::memmove(head_at(page, head), head_at(fork, head), head_size * sizeof(uint16_t));
    }
    pass.cpu.kernels.store(key, value, w.dim, head_at(page, head), row.slot % kPageSize);
  }

  // Threads take whole heads: neighbouring positions share the cache lines of a head's keys.
  void rotate_and_store() const {
    float* spare = pass.per_thread.reserve<float>(size_t(pass.cpu.threads.count()) * w.dim);
    pass.cpu.threads.for_each(w.kv_heads, [&](int head, int thread) {
      for (int index = 0; index < pass.count(); ++index) {
        const Row& row = pass.rows[index];
        for (int q = head * group; q < (head + 1) * group; ++q) {
          float* values = query(index, q);
          turn(values, w.query_norm, row);
          if (w.growth == 0 || row.position < w.period) continue;
          float growth = 1 + w.growth * std::log(float(1 + row.position / w.period));
          for (int d = 0; d < w.dim; ++d) values[d] *= growth;
        }
        if (w.made) write(index, head, spare + thread * w.dim);
      }
    });
  }

  // For one KV head, query i is head i % group of row i / group.
  const Row& row_of(int query) const { return pass.rows[query / group]; }

  // A tile stays within one span and the forks that follow it.
  void attend(float* mixed) const {
    int queries = pass.count() * group;
    std::vector<int> starts, shared;
    size_t longest = 0;
    for (int i = 0; i < queries; ++i) {
      const Span& span = *row_of(i).span;
      longest = std::max(longest, size_t(row_of(i).position) + 1);
      bool follows = i > 0 && &span == row_of(i - 1).span;
      if (i == 0 || i - starts.back() == kQueryTile || !(follows || span.fork >= 0)) {
        starts.push_back(i);
        shared.push_back(int(pages(span).size()));
      } else if (!follows) {
        const std::vector<int>& first = pages(*row_of(starts.back()).span);
        auto same = std::ranges::mismatch(first, pages(span)).in1 - first.begin();
        shared.back() = std::min(shared.back(), int(same));
      }
    }
    int tiles = int(starts.size());
    starts.push_back(queries);
    size_t scratch = kQueryTile * (longest / kScorePadding + 3) * kScorePadding;
    float* scores = pass.per_thread.reserve<float>(pass.cpu.threads.count() * scratch);
    pass.cpu.threads.for_each(w.kv_heads * tiles, [&](int task, int thread) {
      int tile = task % tiles;
      Attention a{};
      a.shared = shared[tile];
      a.count = starts[tile + 1] - starts[tile];
      a.scores = scores + thread * scratch;
      attend_tile(a, task / tiles, starts[tile], mixed);
    });
  }

  void attend_tile(Attention& a, int head, int first, float* mixed) const {
    a.head = head_at(0, head);
    a.page_stride = store.page_stride();
    a.dim = w.dim;
    a.scale = w.scale;
    if (int reach = w.window ? 0 : row_of(first).span->reach) {
      int earliest = row_of(first).position;
      for (int q = 1; q < a.count; ++q) earliest = std::min(earliest, row_of(first + q).position);
      a.skipped = std::max(0, (earliest - reach) / kPageSize - 1);
    }
    for (int q = 0; q < a.count; ++q) {
      int row = (first + q) / group, own = head * group + (first + q) % group;
      a.queries[q] = query(row, own);
      a.out[q] = mixed + row * mixed_width + own * w.dim;
      a.pages[q] = pages(*pass.rows[row].span).data();
      a.lengths[q] = pass.rows[row].position + 1 - a.skipped * kPageSize;
      a.starts[q] = w.window ? std::max(0, a.lengths[q] - w.window)
                             : std::min(pass.earliest, a.lengths[q] - 1);
    }
    pass.cpu.kernels.attend(a);
    for (int q = 0; q < a.count && w.gated; ++q) {
      pass.cpu.kernels.gate(Activation::sigmoid, a.queries[q] + w.dim, a.out[q], w.dim, a.out[q]);
    }
  }
};

}  // namespace

void SelfAttention::check(const Pass& pass) const {
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && dim > 0 && dim % 16 == 0,
          "heads must be a multiple of 16 wide, and query heads a multiple of KV heads");
  require(made >= 0 && made <= 2 && window >= 0 && (growth == 0 || period > 0),
          "a layer's attention has an impossible setting");
  size_t all = size_t(heads) * dim, kept = size_t(kv_heads) * dim;
  require(
      pass.fits(output, pass.attended, all) && pass.fits(inputs, (1 + gated) * all + made * kept),
      "a layer's weights do not have the shapes of the model");
  require(pass.fits(query_norm, dim) && pass.fits(key_norm, dim) && pass.fits(value_norm, dim),
          "the norms of a layer's heads do not fit them");
  require(rope < int(pass.ropes.size()) &&
              (rope < 0 || 2 * pass.ropes[rope].frequencies.size() <= size_t(dim)),
          "a rotary embedding is wider than its heads");
  require((window ? pass.stores.near : pass.stores.far)->holds(layer, 2 * kPageSize * kept),
          "a layer does not fit its KV store");
}

void SelfAttention::run(Pass& pass, Flow flow) const {
  Attending attending{*this, pass};
  float* projected = pass.projected.reserve<float>(pass.count() * attending.stride);
  pass.project_stream(inputs, flow.norm, projected, attending.stride);
  attending.rotate_and_store();
  if (flow.last_state) pass.keep_wanted_rows(projected, attending.stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * attending.mixed_width);
  attending.attend(mixed);
  pass.project(*output, flow.out, pass.width, flow.accumulate,
               [&](int row, int) { return mixed + row * attending.mixed_width; });
}

}  // namespace specrouter

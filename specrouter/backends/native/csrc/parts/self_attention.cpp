#include <algorithm>
#include <cmath>
#include <cstring>

#include "attention_plan.h"
#include "parts.h"

namespace specrouter {
namespace {

struct Attending {
  const SelfAttention& w;
  Pass& pass;
  const KvStore& store = w.window ? *pass.stores.local : *pass.stores.global;
  const int group = w.heads / w.kv_heads;
  const size_t query_size = size_t(1 + w.gated) * w.dim;
  const size_t head_bytes = KvPage{pass.stores.type, w.dim}.bytes();
  const size_t partial_size = w.dim + kPartialExtra;
  const size_t outputs = w.heads * query_size + size_t(w.made) * w.kv_heads * w.dim;
  const size_t stride = outputs + kWidestPanel, mixed_width = size_t(w.heads) * w.dim;

  std::byte* head_at(int page, int head) const {
    return store.at(page, w.layer) + head * head_bytes;
  }
  float* query(int row, int head) const {
    return pass.projected.data<float>() + row * stride + head * query_size;
  }

  void turn(float* values, const Gains& norm, const Row& row) const {
    if (norm.size() == size_t(w.dim)) pass.normalised(values, norm, values);
    if (w.rope >= 0) {
      size_t half = pass.ropes[w.rope].frequencies.size();
      const float* cosines = pass.angles[w.rope].data<float>() + row.index * 2 * half;
      pass.cpu.kernels.rotate(values, cosines, cosines + half, int(2 * half));
    }
    if (pass.stores.type == KvType::int8) pass.cpu.kernels.hadamard(values, w.dim);
  }

  void write(int index, int head, float* spare) const {
    const Row& row = pass.rows[index];
    float* key = query(index, w.heads) + head * w.dim;
    if (w.made == 1) std::copy_n(key, w.dim, spare);
    float* value = w.made == 1 ? spare : key + w.kv_heads * w.dim;
    pass.normalised(value, w.value_norm, value);
    turn(key, w.key_norm, row);
    int page = w.window ? row.span->local.pages[row.position / kPageSize] : row.slot / kPageSize;
    int fork = w.window ? row.span->local.fork : row.span->fork;
    if (row.first && fork >= 0) {
      std::memmove(head_at(page, head), head_at(fork, head), head_bytes);
    }
    pass.cpu.kernels.store(pass.stores.type, key, value, w.dim, head_at(page, head),
                           row.slot % kPageSize);
  }

  void turn_query(int index, int head) const {
    const Row& row = pass.rows[index];
    float* values = query(index, head);
    turn(values, w.query_norm, row);
    if (w.growth == 0 || row.position < w.period) return;
    float growth = 1 + w.growth * std::log(float(1 + row.position / w.period));
    for (int d = 0; d < w.dim; ++d) values[d] *= growth;
  }

  void normalise_across_heads() const {
    if (w.query_norm.size() <= size_t(w.dim)) return;
    pass.for_each_row("norm", outputs, [&](int row) {
      float *queries = query(row, 0), *keys = query(row, w.heads);
      pass.normalised(queries, w.query_norm, queries);
      if (w.key_norm.size() > size_t(w.dim)) pass.normalised(keys, w.key_norm, keys);
    });
  }

  // Threads take whole heads: neighbouring positions share the cache lines of a head's keys. Each
  // KV head has one task, and its queries another.
  void rotate_and_store() const {
    float* spare = pass.per_thread.reserve<float>(size_t(pass.cpu.threads.count()) * w.dim);
    size_t bytes = size_t(pass.count()) * w.dim * (8 * w.heads + 64 * w.made * w.kv_heads);
    pass.cpu.threads.for_each({"rotate", 2 * w.kv_heads, bytes}, [&](int task, int thread) {
      int head = task / 2;
      for (int index = 0; index < pass.count(); ++index) {
        if (task % 2) {
          for (int q = head * group; q < (head + 1) * group; ++q) turn_query(index, q);
        } else if (w.made) {
          write(index, head, spare + thread * w.dim);
        }
      }
    });
  }

  // A batch's queries for one KV head, with their partial results in `partials`.
  void fill(const AttentionPlan& plan, const QueryBatch& batch, int head, float* partials,
            Query* queries) const {
    for (int i = 0; i < batch.count; ++i) {
      const PlannedQuery& planned = plan.queries[batch.first + i];
      queries[i] = planned.query;
      queries[i].numbers = query(planned.row, head * group + planned.member);
      queries[i].partials = partials;
      partials += planned.chunks() * partial_size;
    }
  }

  void finish(const PlannedQuery& planned, int kv_head, const float* partials, float* mixed) const {
    int head = kv_head * group + planned.member;
    float* out = mixed + planned.row * mixed_width + head * w.dim;
    pass.cpu.kernels.merge(partials, planned.chunks(), w.dim,
                           w.sinks.empty() ? -INFINITY : w.sinks[head], out);
    if (!w.gated) return;
    pass.cpu.kernels.gate(Activation::sigmoid, query(planned.row, head) + w.dim, out, w.dim, out);
  }

  void attend(float* mixed) const {
    Threads& threads = pass.cpu.threads;
    AttentionPlan plan(pass, w);
    size_t per_thread = size_t(kMostQueries) * w.dim + plan.thread_partials * partial_size;
    float* scratch = pass.per_thread.reserve<float>(threads.count() * per_thread);
    float* common = pass.partials.reserve<float>(plan.common_partials * partial_size);

    // A query's share of a chunk's arithmetic takes about as long as reading half of that chunk.
    size_t bytes = plan.positions * w.kv_heads * head_bytes / (2 * kPageSize);
    threads.for_each({"attend", int(plan.tasks.size()), bytes}, [&](int index, int thread) {
      const AttentionTask& task = plan.tasks[index];
      const QueryBatch& batch = plan.batches[task.batch];
      float* spare = scratch + thread * per_thread;
      Query queries[kMostQueries];
      fill(plan, batch, task.head,
           task.partials < 0 ? spare + kMostQueries * w.dim : common + task.partials * partial_size,
           queries);
      pass.cpu.kernels.attend({head_at(0, task.head), ptrdiff_t(store.page_bytes()),
                               pass.stores.type, w.dim, w.scale, queries, batch.count,
                               task.first_chunk, task.end_chunk, spare});
      for (int i = 0; task.partials < 0 && i < batch.count; ++i) {
        finish(plan.queries[batch.first + i], task.head, queries[i].partials, mixed);
      }
    });
    bytes = plan.common_partials * partial_size * sizeof(float);
    threads.for_each({"merge", int(plan.merges.size()), bytes}, [&](int index, int) {
      const AttentionMerge& merge = plan.merges[index];
      finish(plan.queries[merge.query], merge.head, common + merge.partials * partial_size, mixed);
    });
  }
};

}  // namespace

void SelfAttention::check(const Pass& pass) const {
  require(heads > 0 && kv_heads > 0 && heads % kv_heads == 0 && dim > 0 && dim % 16 == 0,
          "heads must be a multiple of 16 wide, and query heads a multiple of KV heads");
  require(made >= 0 && made <= 2 && window >= 0 && scale > 0 && (growth == 0 || period > 0),
          "a layer's attention has an impossible setting");
  size_t all = size_t(heads) * dim, kept = size_t(kv_heads) * dim;
  require(pass.fits(output, pass.attended, all) &&
              pass.fits(inputs, (1 + gated) * all + made * kept, pass.width),
          "a layer's weights do not have the shapes of the model");
  bool across = query_norm.size() == all && key_norm.size() == kept && made == 2 && !gated;
  require((across || (pass.fits(query_norm, dim) && pass.fits(key_norm, dim))) &&
              pass.fits(value_norm, dim) && pass.fits(sinks, heads),
          "the norms or sinks of a layer's heads do not fit them");
  require(rope < int(pass.ropes.size()) &&
              (rope < 0 || 2 * pass.ropes[rope].frequencies.size() <= size_t(dim)),
          "a rotary embedding is wider than its heads");
  size_t bytes = kv_heads * KvPage{pass.stores.type, dim}.bytes();
  require((window ? pass.stores.local : pass.stores.global)->holds(layer, bytes),
          "a layer does not fit its KV store");
}

void SelfAttention::run(Pass& pass, Flow flow) const {
  Attending attending{*this, pass};
  float* projected = pass.projected.reserve<float>(pass.count() * attending.stride);
  pass.project_stream(inputs, flow.norm, projected, attending.stride);
  attending.normalise_across_heads();
  attending.rotate_and_store();
  if (flow.last_state) pass.keep_wanted_rows(projected, attending.stride);
  float* mixed = pass.mixed.reserve<float>(pass.count() * attending.mixed_width);
  attending.attend(mixed);
  pass.project(*output, mixed, attending.mixed_width, flow.out, pass.width, flow.accumulate);
}

}  // namespace specrouter

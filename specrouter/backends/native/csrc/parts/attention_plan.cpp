#include "attention_plan.h"

#include <algorithm>
#include <climits>

namespace specrouter {
namespace {

constexpr int kTasksPerThread = 12;  // With fewer, threads wait long for the last one.
constexpr int kSmallBatch = 12;
constexpr size_t kMostCommonPartials = 1 << 16;  // Some tens of megabytes.

}  // namespace

AttentionPlan::AttentionPlan(const Pass& pass, const SelfAttention& layer) {
  int threads = pass.cpu.threads.count();
  list_queries(pass, layer);
  int each = int(queries.size()) * layer.kv_heads / (threads * kTasksPerThread);
  make_batches(queries.size() <= kMostQueries
                   ? kMostQueries
                   : std::clamp(each / kSmallBatch * kSmallBatch, kSmallBatch, kMostQueries));
  make_tasks(layer.kv_heads, threads);
}

// In the order of their page tables, which brings together the spans that share a prefix.
void AttentionPlan::list_queries(const Pass& pass, const SelfAttention& layer) {
  auto pages = [&](int row) -> const std::vector<int>& {
    return layer.window ? pass.rows[row].span->local.pages : pass.rows[row].span->pages;
  };
  std::vector<int> firsts;  // Of each span's rows.
  for (int row = 0; row < pass.count(); ++row) {
    if (row == 0 || pass.rows[row].span != pass.rows[row - 1].span) firsts.push_back(row);
  }
  std::ranges::sort(firsts, {}, pages);

  int previous = -1;
  for (int first : firsts) {
    const Span* span = pass.rows[first].span;
    const std::vector<int>& table = pages(first);
    int common =
        previous < 0 ? 0 : int(std::ranges::mismatch(table, pages(previous)).in1 - table.begin());
    previous = first;
    int reach = layer.window ? 0 : span->reach;
    for (int row = first; row < pass.count() && pass.rows[row].span == span; ++row) {
      int position = pass.rows[row].position;
      Query query{};
      query.pages = table.data();
      query.skipped = reach ? std::max(0, (position - reach) / kPageSize - 1) : 0;
      query.end = position + 1 - query.skipped * kPageSize;
      query.begin = std::min(pass.earliest, query.end - 1);
      if (layer.window) query.begin = std::max(query.begin, query.end - layer.window);
      if (pass.sees_ahead) query.end += span->positions.back() - position;
      if (!queries.empty() && queries.back().query.skipped == query.skipped) {
        query.shared = row > first ? INT_MAX : (common - query.skipped) * kPageSize;
      }
      for (int member = 0; member < layer.heads / layer.kv_heads; ++member) {
        queries.push_back({query, row, member});
        query.shared = INT_MAX;
      }
    }
  }
}

void AttentionPlan::make_batches(int largest) {
  for (int i = 0; i < int(queries.size()); ++i) {
    const PlannedQuery& planned = queries[i];
    const Query& query = planned.query;
    bool shares = query.shared > query.begin + std::min(kChunk, (query.end - query.begin) / 2);
    if (!shares || batches.back().count == largest) batches.push_back({i, 0, INT_MAX, 0, 0});
    QueryBatch& batch = batches.back();
    ++batch.count;
    positions += query.end - query.begin;
    batch.first_chunk = std::min(batch.first_chunk, planned.first_chunk());
    batch.end_chunk = std::max(batch.end_chunk, planned.end_chunk());
    batch.partials += planned.chunks();
  }
}

// A batch that is too large a part of the work is cut into ranges of chunks. Tasks that follow one
// another read pages that do, so that each can fetch for the next.
void AttentionPlan::make_tasks(int heads, int threads) {
  size_t work = 0;
  for (const QueryBatch& batch : batches) work += batch.partials * heads;
  for (int index = 0; index < int(batches.size()); ++index) {
    const QueryBatch& batch = batches[index];
    size_t chunks = batch.end_chunk - batch.first_chunk;
    size_t wanted = (batch.partials * threads * kTasksPerThread + work - 1) / work;
    // The first may be the only one, as for a draft at a long context, so it is always cut.
    bool fits = !index || common_partials + batch.partials * heads <= kMostCommonPartials;
    int ranges = threads > 1 && fits ? int(std::min(wanted, chunks)) : 1;
    auto edge = [&](int range) { return batch.first_chunk + int(chunks * range / ranges); };
    for (int head = 0; head < heads; ++head) {
      ptrdiff_t partials = ranges > 1 ? ptrdiff_t(common_partials) : -1;
      for (int range = 0; range < ranges; ++range) {
        tasks.push_back({index, head, edge(range), edge(range + 1), partials});
      }
      if (ranges == 1) thread_partials = std::max(thread_partials, batch.partials);
      for (int query = batch.first; ranges > 1 && query < batch.first + batch.count; ++query) {
        merges.push_back({query, head, common_partials});
        common_partials += queries[query].chunks();
      }
    }
  }
}

}  // namespace specrouter

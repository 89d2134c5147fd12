// Divides one layer's attention among threads. No choice made here changes a result.
#pragma once

#include "parts.h"

namespace specrouter {

// The same for every KV head, so `query` lacks its numbers and its partial results.
struct PlannedQuery {
  Query query;
  int row, member;  // Which of the query heads that share a KV head.

  int first_chunk() const { return query.begin / kChunk; }
  int end_chunk() const { return (query.end + kChunk - 1) / kChunk; }
  int chunks() const { return end_chunk() - first_chunk(); }
};

// Successive queries with pages in common, which they read once for all.
struct QueryBatch {
  int first, count;
  int first_chunk, end_chunk;
  size_t partials;  // One for each chunk of each query.
};

struct AttentionTask {
  int batch, head, first_chunk, end_chunk;
  // Where the batch's partial results for this head begin, if several tasks share its chunks.
  // With -1 the task has all the chunks, and merges them itself.
  ptrdiff_t partials;
};

// Of one query whose chunks were shared among tasks.
struct AttentionMerge {
  int query, head;
  size_t partials;
};

struct AttentionPlan {
  AttentionPlan(const Pass& pass, const SelfAttention& layer);

  std::vector<PlannedQuery> queries;
  std::vector<QueryBatch> batches;
  std::vector<AttentionTask> tasks;
  std::vector<AttentionMerge> merges;  // These follow all the tasks.
  size_t thread_partials = 0, common_partials = 0;
  size_t positions = 0;  // That the queries of one KV head attend to, in all.

 private:
  void list_queries(const Pass& pass, const SelfAttention& layer);
  void make_batches(int largest);
  void make_tasks(int heads, int threads);
};

}  // namespace specrouter

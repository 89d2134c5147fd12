// Attention over paged keys and values, a chunk of positions at a time.
//
// Chunks start at multiples of kChunk. Each has a softmax of its own and gives a query a partial
// result, and `merge` adds those up in order. So it does not matter which thread computed a chunk,
// or which other queries read it at the same time.
//
// Positions outside a query's range get a weight of exactly zero, and pages hold only finite
// numbers, so what a longer neighbour or a rollback left there adds nothing.
#pragma once

#include "kv_products.h"

namespace specrouter {
namespace {

constexpr int kChunkPages = kChunk / kPageSize;
constexpr int kBlocks = kAttentionVectors / kLineVectors;  // That a tile reads side by side.
constexpr int kPagesAhead = 16;
constexpr float kHidden = -__builtin_inff();

// 2^x − 2^−30 for x ≤ 0, and exactly zero from −30 down. Its relative error is 3e-6.
INLINE Floats weight_of(Floats x) {
  constexpr float kShift = 0x1.8p23f + 127;  // Leaves the nearest integer, biased, in the low bits.
  x = greater(x, pinned(splat(-30.0f)));     // Against a constant, GCC would compare and blend.
  Floats shifted = x + kShift, r = x - (shifted - kShift), sum = splat(0.00958285343f);
  constexpr float kSeries[] = {0.0559064285f, 0.240240986f, 0.693124193f, 1.0f};
  UNROLL for (float term : kSeries) sum = fma(sum, r, splat(term));
  return fma(sum, (Floats)((Words)shifted << 23), splat(-0x1p-30f));
}

// Queries that share one read of a chunk. Pages are counted from the chunk's first.
template <KvType Type>
struct QueryTile {
  const Query* queries;
  const Factors<Type>* factors;   // [query][16 dimensions]
  const float *steps, *excesses;  // Of each query's factors.
  int chunk, first_page, end_page;
  const std::byte* pages[kChunkPages];
  const std::byte* ahead[kChunkPages];  // What to ask memory for, while reading each page.
};

// Otherwise GCC keeps each offset from this address in a register of its own, and runs out.
INLINE const std::byte* opaque(const std::byte* address) {
  asm("" : "+r"(address));
  return address;
}

INLINE void fetch(const std::byte* address, size_t bytes) {
  address = opaque(address);
  UNROLL for (size_t i = 0; i < bytes; i += kLine) __builtin_prefetch(address + i);
}

// Positions lie in the lanes. The scores still lack their query's step.
template <int Count, KvType Type>
INLINE void score(const QueryTile<Type>& tile, KvPage layout, float (*scores)[kChunk]) {
  for (int first = tile.first_page; first < tile.end_page; first += kBlocks) {
    int pages[kBlocks];  // Past the end, the last is done again.
    UNROLL for (int i = 0; i < kBlocks; ++i) {
      pages[i] = lesser(first + i, tile.end_page - 1);
      __builtin_prefetch(tile.ahead[pages[i]] + layout.key_steps());
      __builtin_prefetch(tile.ahead[pages[i]] + layout.value_steps());
    }
    typename Factors<Type>::Sums sums[Count][kAttentionVectors] = {};
    int block = 0, blocks = layout.dim / 16;
    do {
      size_t offset = layout.keys() + block * layout.block_bytes();
      const std::byte* keys[kBlocks];
      UNROLL for (int i = 0; i < kBlocks; ++i) {
        keys[i] = opaque(tile.pages[pages[i]] + offset);
        fetch(tile.ahead[pages[i]] + offset, layout.block_bytes());
      }
      Factors<Type>::template add<Side::keys>(sums, keys, tile.factors + block, blocks);
    } while (++block < blocks);
    UNROLL for (int v = 0; v < kAttentionVectors; ++v) {
      int page = pages[v / kLineVectors], lane = v % kLineVectors * kLanes;
      auto steps = load<Floats>(tile.pages[page] + layout.key_steps() + lane * sizeof(float));
      UNROLL for (int q = 0; q < Count; ++q) {
        Floats sum = to_floats(sums[q][v]);
        if (Type == KvType::int8) sum -= tile.excesses[q];
        save(scores[q] + page * kPageSize + lane, sum * steps);
      }
    }
  }
}

INLINE float* partial_of(const Query& query, int chunk, int dim) {
  return query.partials + (chunk - query.begin / kChunk) * (dim + kPartialExtra);
}

// Turns scores into weights, each times its value's step, and those into factors with `steps`.
// It goes through all queries at each stage, so that one's reductions overlap the next one's work.
template <KvType Type>
__attribute__((noinline)) void soften(const QueryTile<Type>& tile, int count, KvPage layout,
                                      float (*scores)[kChunk],
                                      Factors<Type> (*weights)[kChunkPages], float* steps) {
  int begin = tile.first_page * kPageSize, end = tile.end_page * kPageSize;
  int start = tile.chunk * kChunk;
  // A tile with few queries is bound by memory, which would lie idle here. So some of the values
  // ahead are asked for early.
  size_t early = count < kQueryTile ? layout.bytes() / 4 : 0;
  float tops[kQueryTile], squares[kQueryTile];
  for (int q = 0; q < count; ++q) {
    for (int i = begin; i < tile.queries[q].begin - start; ++i) scores[q][i] = kHidden;
    for (int i = tile.queries[q].end - start; i < end; ++i) scores[q][i] = kHidden;
    Floats top = splat(kHidden);
    for (int i = begin; i < end; i += kPageSize) {
      Floats best = load<Floats>(scores[q] + i);
      UNROLL for (int j = kLanes; j < kPageSize; j += kLanes) {
        best = greater(best, load<Floats>(scores[q] + i + j));
      }
      top = greater(top, best);
    }
    tops[q] = maximum(top);
  }
  for (int q = 0; q < count; ++q) {
    Floats sum{}, squared{}, top = splat(tops[q]), step = splat(tile.steps[q]);
    for (int page = tile.first_page; page < tile.end_page; ++page) {
      const std::byte* value_steps = tile.pages[page] + layout.value_steps();
      for (size_t i = q * kLine; i < early; i += count * kLine) {
        __builtin_prefetch(tile.ahead[page] + layout.values() + i);
      }
      UNROLL for (int j = 0; j < kPageSize; j += kLanes) {
        float* place = scores[q] + page * kPageSize + j;
        Floats weight = weight_of((load<Floats>(place) - top) * step);
        sum += weight;
        weight *= load<Floats>(value_steps + j * sizeof(float));
        squared = fma(weight, weight, squared);
        save(place, weight);
      }
    }
    float* extra = partial_of(tile.queries[q], tile.chunk, layout.dim) + layout.dim;
    extra[0] = tops[q] * tile.steps[q];
    extra[1] = total(sum);
    squares[q] = total(squared);
  }
  for (int q = 0; q < count; ++q) {
    steps[q] = Factors<Type>::template round<Side::values>(
        scores[q] + begin, end - begin, squares[q], weights[q] + tile.first_page);
  }
}

// The dimensions from `d` lie in the lanes.
template <int Count, int Blocks, KvType Type>
INLINE void mix(const QueryTile<Type>& tile, KvPage layout,
                const Factors<Type> (*weights)[kChunkPages], const float* steps, int d) {
  typename Factors<Type>::Sums sums[Count][Blocks * kLineVectors] = {};
  size_t offset = layout.value(0, d);
  int page = tile.first_page;
  do {
    const std::byte* values[Blocks] = {opaque(tile.pages[page] + offset)};
    UNROLL for (int i = 1; i < Blocks; ++i) values[i] = values[0] + i * layout.block_bytes();
    fetch(tile.ahead[page] + offset, Blocks * layout.block_bytes());
    Factors<Type>::template add<Side::values>(sums, values, *weights + page, kChunkPages);
  } while (++page < tile.end_page);
  UNROLL for (int q = 0; q < Count; ++q) {
    float* out = partial_of(tile.queries[q], tile.chunk, layout.dim) + d;
    UNROLL for (int v = 0; v < Blocks * kLineVectors; ++v) {
      save(out + v * kLanes, to_floats(sums[q][v]) * steps[q]);
    }
  }
}

template <int Count, KvType Type>
__attribute__((noinline)) void attend_tile(const QueryTile<Type>& tile, int dim) {
  KvPage layout{Type, dim};
  alignas(kLine) float scores[Count][kChunk];
  alignas(kLine) Factors<Type> weights[Count][kChunkPages];
  float steps[Count];
  score<Count>(tile, layout, scores);
  soften(tile, Count, layout, scores, weights, steps);
  int d = 0;
  for (; d + 16 * kBlocks <= dim; d += 16 * kBlocks)
    mix<Count, kBlocks>(tile, layout, weights, steps, d);
  for (; kBlocks > 1 && d < dim; d += 16) mix<Count, 1>(tile, layout, weights, steps, d);
}

INLINE const std::byte* page_of(const Attention& a, const Query& query, int index) {
  return a.head + query.pages[index ? index + query.skipped : 0] * a.page_stride;
}

// Queries [first, end), which have the same pages in this chunk. The first tile brings the chunk
// into the cache for the others, and all share out the fetching of the pages that come next.
template <KvType Type>
void attend_chunk(const Attention& a, const float* steps, const float* excesses, int chunk,
                  int first, int end) {
  KvPage layout{a.type, a.dim};
  const Query* longest = a.queries + first;
  int begin = longest->begin, start = chunk * kChunkPages;
  for (const Query* query = longest; query < a.queries + end; ++query) {
    begin = lesser(begin, query->begin);
    if (query->end > longest->end) longest = query;
  }
  int first_page = begin / kPageSize, end_page = (longest->end + kPageSize - 1) / kPageSize;
  QueryTile<Type> tile;
  tile.chunk = chunk;
  tile.first_page = greater(first_page - start, 0);
  tile.end_page = lesser(end_page - start, kChunkPages);
  const std::byte* ahead[kChunkPages];
  // After a head's last page comes the next head's first.
  int next = start + tile.first_page + lesser(kPagesAhead, end_page - first_page);
  for (int page = tile.first_page; page < tile.end_page; ++page, ++next) {
    tile.pages[page] = page_of(a, *longest, start + page);
    ahead[page] = next < end_page
                      ? page_of(a, *longest, next)
                      : page_of(a, *longest, next - end_page + first_page) + layout.bytes();
  }
  int tiles = (end - first + kQueryTile - 1) / kQueryTile;
  for (int t = 0; t < tiles; ++t) {
    int from = first + (end - first) * t / tiles, to = first + (end - first) * (t + 1) / tiles;
    for (int page = tile.first_page; page < tile.end_page; ++page)
      tile.ahead[page] = tile.pages[page];
    for (int page = tile.first_page + t; page < tile.end_page; page += tiles) {
      tile.ahead[page] = ahead[page];
    }
    tile.queries = a.queries + from;
    tile.factors = reinterpret_cast<const Factors<Type>*>(a.scratch) + from * a.dim / 16;
    tile.steps = steps + from;
    tile.excesses = excesses + from;
    with_constant<kQueryTile>(to - from, [&]<int Count>() { attend_tile<Count>(tile, a.dim); });
  }
}

template <KvType Type>
void attend_as(const Attention& a) {
  float steps[kMostQueries], excesses[kMostQueries];
  for (int q = 0; q < a.count; ++q) {
    const float* numbers = a.queries[q].numbers;
    Floats squares{};
    for (int d = 0; d < a.dim; d += kLanes) {
      squares = fma(load<Floats>(numbers + d), load<Floats>(numbers + d), squares);
    }
    auto* factors = reinterpret_cast<Factors<Type>*>(a.scratch) + q * a.dim / 16;
    steps[q] = Factors<Type>::template round<Side::keys>(numbers, a.dim, total(squares), factors) *
               (a.scale * 1.44269504f);
    excesses[q] = 0;
    for (int block = 0; block < a.dim / 16; ++block) excesses[q] += factors[block].excess();
  }
  for (int chunk = a.first_chunk; chunk < a.end_chunk; ++chunk) {
    int start = chunk * kChunk, stop = start + kChunk;
    auto reads = [&](int q) { return a.queries[q].begin < stop && a.queries[q].end > start; };
    for (int first = 0, end; first < a.count; first = end) {
      end = first + 1;
      if (!reads(first)) continue;
      while (end < a.count && reads(end) && a.queries[end].shared >= stop) ++end;
      attend_chunk<Type>(a, steps, excesses, chunk, first, end);
    }
  }
}

void attend(const Attention& a) {
  a.type == KvType::int8 ? attend_as<KvType::int8>(a) : attend_as<KvType::int16>(a);
}

// The sink is one more score, whose value is zero. Minus infinity stands for none.
void merge(const float* partials, int count, int dim, float sink, float* out) {
  size_t stride = dim + kPartialExtra;
  float top = sink *= 1.44269504f;
  for (int c = 0; c < count; ++c) top = greater(top, partials[c * stride + dim]);
  float sum = weight_of(splat(sink - top))[0];
  for (int d = 0; d < dim; d += kLanes) save(out + d, Floats{});
  for (const float* partial = partials; count--; partial += stride) {
    Floats weight = weight_of(splat(partial[dim] - top));
    sum += weight[0] * partial[dim + 1];
    for (int d = 0; d < dim; d += kLanes) {
      save(out + d, fma(load<Floats>(partial + d), weight, load<Floats>(out + d)));
    }
  }
  for (int d = 0; d < dim; d += kLanes) save(out + d, load<Floats>(out + d) / sum);
}

}  // namespace
}  // namespace specrouter

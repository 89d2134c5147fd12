#include "model.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace specrouter {

Model::Model(std::shared_ptr<Cpu> cpu, Weights weights, std::shared_ptr<KvStore> store)
    : cpu_(std::move(cpu)), weights_(std::move(weights)), store_(std::move(store)) {
  const Weights& w = weights_;
  require(!w.layers.empty() && int(w.layers.size()) <= store_->layers,
          "a model needs from one layer to as many as its KV store has");
  auto fits = [&](const std::shared_ptr<Matrix>& matrix, size_t outputs, size_t inputs) {
    return matrix->cpu() == cpu_.get() && size_t(matrix->outputs()) == outputs &&
           size_t(matrix->inputs()) == inputs;
  };
  auto stack_fits = [&](const Stack& stack, size_t outputs) {
    for (const auto& matrix : stack) {
      if (!matrix || !fits(matrix, matrix->outputs(), width())) return false;
      outputs -= matrix->outputs();
    }
    return outputs == 0;
  };
  heads_ = w.layers[0].output->inputs() / store_->dim;
  require(heads_ > 0 && heads_ % store_->heads == 0, "query heads must be a multiple of KV heads");
  require(w.frequencies.size() * 2 == size_t(store_->dim), "one frequency per pair of dimensions");
  require(fits(w.head, w.embedding->outputs(), width()) && w.final_norm.size() == width(),
          "the embedding, the final norm and the head do not fit together");
  size_t inner = w.layers[0].down->inputs();
  for (const Layer& layer : w.layers) {
    require(layer.attention_norm.size() == width() && layer.mlp_norm.size() == width() &&
                stack_fits(layer.qkv, qkv_width()) && fits(layer.output, width(), query_width()) &&
                stack_fits(layer.gate_up, 2 * inner) && fits(layer.down, width(), inner),
            "a layer's weights do not have the shapes of the model");
    require(layer.query_norm.size() == layer.key_norm.size() && layer.window >= 0 &&
                (layer.key_norm.empty() || layer.key_norm.size() == size_t(store_->dim)),
            "a layer's window, or the norms of its heads, do not fit the model");
  }
}

std::unique_ptr<float[]> Model::forward(const std::vector<Span>& spans) {
  std::lock_guard lock(cpu_->busy);
  begin(spans);
  size_t inner = weights_.layers[0].down->inputs(), mlp_stride = 2 * inner + kWidestPanel;
  float* hidden = hidden_.data<float>();
  float* qkv = qkv_.reserve<float>(rows_.size() * qkv_stride());
  float* mixed = mixed_.reserve<float>(rows_.size() * query_width());
  float* gate_up = gate_up_.reserve<float>(rows_.size() * mlp_stride);

  for (int index = 0, count = int(weights_.layers.size()); index < count; ++index) {
    const Layer& layer = weights_.layers[index];
    project_normalised(layer.qkv, layer.attention_norm, qkv, qkv_stride());
    rotate_and_store(index);
    if (index == count - 1) keep_wanted_rows();
    attend(index);
    project(*layer.output, hidden, width(), true,
            [&](int row, int) { return mixed + row * query_width(); });
    project_normalised(layer.gate_up, layer.mlp_norm, gate_up, mlp_stride);
    project(*layer.down, hidden, width(), true, [&](int row, int) {
      float* gate = gate_up + row * mlp_stride;
      cpu_->kernels.gate(gate, gate + inner, int(inner));
      return gate;
    });
  }
  std::unique_ptr<float[]> logits(new float[rows_.size() * logits_stride()]);
  project_normalised({weights_.head}, weights_.final_norm, logits.get(), logits_stride());
  return logits;
}

void Model::check(const Span& span) const {
  auto below = [](const std::vector<int>& values, size_t end) {
    return std::all_of(values.begin(), values.end(),
                       [&](int value) { return value >= 0 && size_t(value) < end; });
  };
  size_t rows = span.tokens.size();
  require(span.positions.size() == rows && span.slots.size() == rows,
          "a span needs one position and one slot per token");
  require(span.wanted >= 0 && size_t(span.wanted) <= rows, "more rows are wanted than were given");
  require(span.reach >= 0, "a span's reach is negative");
  require(below(span.tokens, weights_.embedding->outputs()), "a token is outside the vocabulary");
  require(below(span.pages, store_->pages) && span.fork < store_->pages,
          "a page is outside the KV store");
  require(below(span.slots, size_t(store_->pages) * kPageSize), "a slot is outside the KV store");
  require(below(span.positions, span.pages.size() * kPageSize), "a position is past its pages");
}

// Lists the rows, and looks up each one's embedding and rotation.
void Model::begin(const std::vector<Span>& spans) {
  rows_.clear();
  for (const Span& span : spans) {
    check(span);
    for (int i = 0, count = int(span.tokens.size()); i < count; ++i) {
      bool wanted = i >= count - span.wanted;
      rows_.push_back({&span, span.tokens[i], span.positions[i], span.slots[i], wanted,
                       i == 0 ? span.fork : -1});
    }
  }
  size_t dim = store_->dim;
  float* hidden = hidden_.reserve<float>(rows_.size() * width());
  float* angles = angles_.reserve<float>(rows_.size() * dim);
  cpu_->threads.for_each(int(rows_.size()), [&](int row, int) {
    weights_.embedding->unpack(rows_[row].token, hidden + row * width());
    for (size_t i = 0; i < dim / 2; ++i) {
      float angle = float(rows_[row].position) * weights_.frequencies[i];
      angles[row * dim + i] = weights_.amplitude * std::cos(angle);
      angles[row * dim + dim / 2 + i] = weights_.amplitude * std::sin(angle);
    }
  });
}

// Threads take whole heads: neighbouring positions share the cache lines of a head's keys.
void Model::rotate_and_store(int layer) {
  const Kernels& kernels = cpu_->kernels;
  int dim = store_->dim, group = heads_ / store_->heads;
  cpu_->threads.for_each(store_->heads, [&](int head, int) {
    for (size_t row = 0; row < rows_.size(); ++row) {
      const float* cosines = angles_.data<float>() + row * dim;
      float* queries = qkv_.data<float>() + row * qkv_stride();
      float* key = queries + query_width() + head * dim;
      auto turn = [&](float* values, const std::vector<float>& gain) {
        if (!gain.empty()) kernels.normalise(values, gain.data(), dim, weights_.epsilon, values);
        kernels.rotate(values, cosines, cosines + dim / 2, dim);
      };
      for (int q = head * group; q < (head + 1) * group; ++q) {
        turn(queries + q * dim, weights_.layers[layer].query_norm);
      }
      turn(key, weights_.layers[layer].key_norm);
      int slot = rows_[row].slot, fork = rows_[row].fork;
      uint16_t* page = store_->head(slot / kPageSize, layer, head);
      if (fork >= 0) {
        std::memmove(page, store_->head(fork, layer, head), store_->head_size() * sizeof *page);
      }
      kernels.store(key, key + store_->heads * dim, dim, page, slot % kPageSize);
    }
  });
}

// Once the last layer's keys and values are stored, nothing reads the other rows again.
void Model::keep_wanted_rows() {
  float *hidden = hidden_.data<float>(), *qkv = qkv_.data<float>();
  size_t kept = 0;
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (!rows_[row].wanted) continue;
    if (kept != row) {
      std::copy_n(hidden + row * width(), width(), hidden + kept * width());
      std::copy_n(qkv + row * qkv_stride(), query_width(), qkv + kept * qkv_stride());
      rows_[kept] = rows_[row];
    }
    ++kept;
  }
  rows_.resize(kept);
}

void Model::attend(int layer) {
  // For one KV head, query i is head i % group of row i / group. A tile stays within one span and
  // the forks that follow it.
  int dim = store_->dim, group = heads_ / store_->heads, queries = int(rows_.size()) * group;
  int window = weights_.layers[layer].window;
  std::vector<int> starts, shared;
  size_t longest = 0;
  for (int i = 0; i < queries; ++i) {
    const Span& span = *rows_[i / group].span;
    longest = std::max(longest, size_t(rows_[i / group].position) + 1);
    bool follows = i > 0 && &span == rows_[(i - 1) / group].span;
    if (i == 0 || i - starts.back() == kQueryTile || !(follows || span.fork >= 0)) {
      starts.push_back(i);
      shared.push_back(int(span.pages.size()));
    } else if (!follows) {
      const std::vector<int>& first = rows_[starts.back() / group].span->pages;
      auto same = std::ranges::mismatch(first, span.pages).in1 - first.begin();
      shared.back() = std::min(shared.back(), int(same));
    }
  }
  int tiles = int(starts.size());
  starts.push_back(queries);
  size_t scratch = kQueryTile * (longest / kScorePadding + 3) * kScorePadding;
  float* scores = per_thread_.reserve<float>(cpu_->threads.count() * scratch);

  cpu_->threads.for_each(store_->heads * tiles, [&](int task, int thread) {
    int head = task / tiles, first = starts[task % tiles];
    Attention a{};
    a.head = store_->head(0, layer, head);
    a.page_stride = store_->page_stride();
    a.shared = shared[task % tiles];
    a.dim = dim;
    a.count = starts[task % tiles + 1] - first;
    a.scale = 1.0f / std::sqrt(float(dim));
    a.scores = scores + thread * scratch;
    if (int reach = window ? 0 : rows_[first / group].span->reach) {
      int earliest = rows_[first / group].position;
      for (int q = 1; q < a.count; ++q) {
        earliest = std::min(earliest, rows_[(first + q) / group].position);
      }
      a.skipped = std::max(0, (earliest - reach) / kPageSize - 1);
    }
    for (int q = 0; q < a.count; ++q) {
      int row = (first + q) / group, column = (head * group + (first + q) % group) * dim;
      a.queries[q] = qkv_.data<float>() + row * qkv_stride() + column;
      a.out[q] = mixed_.data<float>() + row * query_width() + column;
      a.pages[q] = rows_[row].span->pages.data();
      a.lengths[q] = rows_[row].position + 1 - a.skipped * kPageSize;
      a.starts[q] = window ? std::max(0, a.lengths[q] - window) : 0;
    }
    cpu_->kernels.attend(a);
  });
}

// Multiplies by `matrix` the rows that source(row, thread) gives.
template <class Source>
void Model::project(const Matrix& matrix, float* out, size_t stride, bool accumulate,
                    const Source& source) {
  int rows = int(rows_.size());
  std::byte* encoded = encoded_.reserve<std::byte>(matrix.encoded_bytes(rows));
  cpu_->threads.for_each(
      rows, [&](int row, int thread) { matrix.encode(source(row, thread), row, rows, encoded); });
  matrix.multiply(encoded, rows, out, stride, accumulate);
}

// Each matrix writes over the padding of the one before.
void Model::project_normalised(const Stack& stack, const std::vector<float>& gain, float* out,
                               size_t stride) {
  float* scratch = per_thread_.reserve<float>(cpu_->threads.count() * width());
  for (const auto& matrix : stack) {
    project(*matrix, out, stride, false, [&](int row, int thread) {
      float* normalised = scratch + thread * width();
      cpu_->kernels.normalise(hidden_.data<float>() + row * width(), gain.data(), int(width()),
                              weights_.epsilon, normalised);
      return normalised;
    });
    if (out) out += matrix->outputs();
  }
}

}  // namespace specrouter

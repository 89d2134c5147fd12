#include "model.h"

#include <algorithm>
#include <cmath>

#include "head.h"

namespace specrouter {

Model::Model(std::shared_ptr<Cpu> cpu, Stores stores, Weights weights, std::vector<Rope> ropes,
             float epsilon)
    : cpu_(std::move(cpu)),
      weights_(std::move(weights)),
      pass_{*cpu_,
            std::move(stores),
            size_t(weights_.embedding->inputs()),
            epsilon,
            std::move(ropes),
            weights_.layer_inputs ? size_t(weights_.layer_inputs->table->inputs()) : 0} {
  const Weights& w = weights_;
  size_t width = pass_.width;
  pass_.angles.resize(pass_.ropes.size());
  require(pass_.fits(w.head, w.embedding->outputs(), width) && w.final_norm.size() == width,
          "the embedding, the final norm and the head do not fit together");
  if (const auto& own = w.layer_inputs) {
    require(own->table->outputs() >= w.embedding->outputs() && !own->norm.empty() &&
                own->norm.size() % 16 == 0 && pass_.layer_inputs % own->norm.size() == 0 &&
                pass_.fits(own->projection, pass_.layer_inputs, width),
            "the layers' own inputs do not have the shapes of the model");
  }
  for (const Block& block : w.blocks) {
    require(!block.branches.empty() && pass_.fits(block.after, width), "a norm does not fit");
    for (const Branch& branch : block.branches) {
      require(pass_.fits(branch.before, width) && pass_.fits(branch.after, width),
              "a norm does not fit");
      std::visit([&](const auto& part) { part.check(pass_); }, branch.part);
      auto* attention = std::get_if<SelfAttention>(&branch.part);
      bool recurrent = std::holds_alternative<DeltaNet>(branch.part);
      windowed_ |= attention && attention->window;
      recurrent_ |= recurrent;
      if (!recurrent && !(attention && attention->made)) continue;
      require(block.branches.size() == 1, "a part that keeps state needs a block of its own");
      last_state_ = &block;
    }
  }
  require(last_state_, "a model needs a layer");
}

std::unique_ptr<float[]> Model::forward(const std::vector<Span>& spans, int frequent, float never) {
  std::lock_guard lock(cpu_->busy);
  begin(spans);
  if (weights_.layer_inputs) make_layer_inputs(*weights_.layer_inputs);
  for (const Block& block : weights_.blocks) run(block);

  std::unique_ptr<float[]> logits(new float[size_t(pass_.count()) * logits_stride()]);
  score(pass_, *weights_.head, weights_.final_norm, weights_.logit_cap, frequent, never,
        logits.get());
  return logits;
}

void Model::check(const Span& span) const {
  auto within = [](const std::vector<int>& values, int least, size_t end) {
    return std::ranges::all_of(values, [&](int v) { return v >= least && v < ptrdiff_t(end); });
  };
  size_t rows = span.tokens.size();
  const Stores& stores = pass_.stores;
  require(span.positions.size() == rows && span.slots.size() == rows,
          "a span needs one position and one slot per token");
  require(span.wanted >= 0 && size_t(span.wanted) <= rows, "more rows are wanted than were given");
  require(span.reach >= 0, "a span's reach is negative");
  require(within(span.tokens, 0, weights_.embedding->outputs()),
          "a token is outside the vocabulary");
  require(within(span.pages, 0, stores.far->pages) && span.fork < stores.far->pages,
          "a page is outside the KV store");
  require(within(span.slots, 0, size_t(stores.far->pages) * kPageSize),
          "a slot is outside the KV store");
  require(within(span.positions, 0, span.pages.size() * kPageSize), "a position is past its pages");
  if (!windowed_ && !recurrent_) return;

  const Near& near = span.near;
  require(within(near.pages, -1, stores.near->pages) && near.fork < stores.near->pages,
          "a near page is outside the KV store");
  require(within(span.positions, 0, near.pages.size() * kPageSize),
          "a position is past its near pages");
  if (!recurrent_ || !rows) return;
  require(within({near.state, near.into}, -1, stores.states->pages),
          "a state is outside the store");
  require(std::ranges::adjacent_find(span.positions, [](int a, int b) { return b != a + 1; }) ==
              span.positions.end(),
          "a recurrent model's positions must follow one another");
  require(near.base >= 0 && near.base <= span.positions.front() && (near.state >= 0 || !near.base),
          "a span starts before its state");
  require(near.into < 0 || (near.into != near.state && near.settle > near.base &&
                            near.settle <= span.positions.back() + 1),
          "a state must settle within its span, into another place");
}

// Lists the rows, and looks up each one's embedding and rotations.
void Model::begin(const std::vector<Span>& spans) {
  pass_.rows.clear();
  for (const Span& span : spans) {
    check(span);
    for (int i = 0, count = int(span.tokens.size()); i < count; ++i) {
      pass_.rows.push_back({&span, pass_.count(), span.tokens[i], span.positions[i], span.slots[i],
                            i >= count - span.wanted, i == 0});
    }
  }
  pass_.hidden.reserve<float>(pass_.count() * pass_.width);
  for (size_t r = 0; r < pass_.ropes.size(); ++r) {
    pass_.angles[r].reserve<float>(pass_.count() * 2 * pass_.ropes[r].frequencies.size());
  }
  cpu_->threads.for_each(pass_.count(), [&](int row, int) {
    float* stream = pass_.stream(row);
    weights_.embedding->unpack(pass_.rows[row].token, stream);
    for (size_t i = 0; i < pass_.width; ++i) stream[i] *= weights_.embedding_scale;
    for (size_t r = 0; r < pass_.ropes.size(); ++r) {
      const Rope& rope = pass_.ropes[r];
      size_t half = rope.frequencies.size();
      float* angles = pass_.angles[r].data<float>() + row * 2 * half;
      for (size_t i = 0; i < half; ++i) {
        float angle = float(pass_.rows[row].position) * rope.frequencies[i];
        angles[i] = rope.amplitude * std::cos(angle);
        angles[half + i] = rope.amplitude * std::sin(angle);
      }
    }
  });
}

void Model::make_layer_inputs(const LayerInputs& w) {
  size_t size = pass_.layer_inputs;
  float* projected = pass_.projected.reserve<float>(pass_.count() * size);
  float* inputs = pass_.inputs.reserve<float>(pass_.count() * size);
  pass_.project_stream({w.projection}, {}, projected, size);
  cpu_->threads.for_each(pass_.count(), [&](int row, int) {
    float *own = inputs + row * size, *other = projected + row * size;
    w.table->unpack(pass_.rows[row].token, own);
    for (size_t i = 0; i < size; ++i) other[i] *= w.projection_scale;
    for (size_t i = 0; i < size; i += w.norm.size()) pass_.normalised(other + i, w.norm, other + i);
    for (size_t i = 0; i < size; ++i) own[i] = own[i] * w.scale + other[i];
  });
}

void Model::run(const Block& block) {
  auto run_branch = [&](const Branch& branch, float* out, bool accumulate) {
    Flow flow{branch.before, out, accumulate, &block == last_state_};
    std::visit([&](const auto& part) { part.run(pass_, flow); }, branch.part);
  };
  if (!pass_.count()) return;
  const std::vector<Branch>& branches = block.branches;
  bool plain = block.after.empty() && block.scale == 1 && block.carry == 1;
  if (plain && branches.size() == 1 && branches[0].after.empty()) {
    return run_branch(branches[0], pass_.stream(0), true);
  }
  size_t width = pass_.width, each = pass_.count() * width;
  float* results = results_.reserve<float>(branches.size() * each);
  for (size_t b = 0; b < branches.size(); ++b) run_branch(branches[b], results + b * each, false);
  cpu_->threads.for_each(pass_.count(), [&](int row, int) {
    float *sum = results + row * width, *stream = pass_.stream(row);
    for (size_t b = 0; b < branches.size(); ++b) {
      float* own = sum + b * each;
      pass_.normalised(own, branches[b].after, own);
      for (size_t i = 0; i < width && b; ++i) sum[i] += own[i];
    }
    pass_.normalised(sum, block.after, sum);
    for (size_t i = 0; i < width; ++i) stream[i] = block.carry * (stream[i] + block.scale * sum[i]);
  });
}

}  // namespace specrouter

#include "model.h"

#include <algorithm>

#include "logits.h"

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
  require(pass_.fits(w.lm_head, w.embedding->outputs(), width) && w.final_norm.size() == width,
          "the embedding, the final norm and the LM head do not fit together");
  if (const auto& inputs = w.layer_inputs) {
    require(inputs->table->outputs() >= w.embedding->outputs() && !inputs->norm.empty() &&
                inputs->norm.size() % 16 == 0 && pass_.layer_inputs % inputs->norm.size() == 0 &&
                pass_.fits(inputs->projection, pass_.layer_inputs, width),
            "the layers' own inputs do not have the shapes of the model");
  }
  for (const ResidualBlock& block : w.blocks) {
    require(!block.branches.empty() && pass_.fits(block.after, width), "a norm does not fit");
    for (const ResidualBranch& branch : block.branches) {
      require(pass_.fits(branch.before, width) && pass_.fits(branch.after, width),
              "a norm does not fit");
      std::visit([&](const auto& part) { part.check(pass_); }, branch.part);
      auto* attention = std::get_if<SelfAttention>(&branch.part);
      bool recurrent =
          std::visit([]<class P>(const P&) { return requires { P::kRecurrent; }; }, branch.part);
      windowed_ |= attention && attention->window;
      recurrent_ |= recurrent;
      if (!recurrent && !(attention && attention->made)) continue;
      require(block.branches.size() == 1, "a part that keeps state needs a block of its own");
      last_state_ = &block;
    }
  }
  require(last_state_, "a model needs a layer");
}

std::unique_ptr<float[]> Model::forward(const std::vector<Span>& spans, int frequent, float never,
                                        const Taps& taps) {
  CpuLock lock(*cpu_);
  const std::vector<ResidualBlock>& blocks = weights_.blocks;
  bool drops = true;
  for (const Tap& tap : taps.each) {
    require(tap.block <= blocks.size() && pass_.fits(tap.norm, pass_.width), "a tap does not fit");
    if (taps.whole && blocks.data() + tap.block > last_state_) drops = false;
  }
  pass_.begin(spans, windowed_, recurrent_);
  embed();
  if (weights_.layer_inputs) make_layer_inputs(*weights_.layer_inputs);
  for (size_t b = 0; b < blocks.size(); ++b) {
    copy_out(taps, b);
    run(blocks[b], drops && &blocks[b] == last_state_);
  }
  copy_out(taps, blocks.size());
  if (!drops) pass_.keep_wanted_rows(nullptr, 0);

  std::unique_ptr<float[]> logits(new float[size_t(pass_.count()) * logits_stride()]);
  compute_logits(pass_, *weights_.lm_head, weights_.final_norm, weights_.logit_cap, frequent, never,
                 logits.get());
  return logits;
}

void Model::embed() {
  for (const Row& row : pass_.rows) {
    require(row.token >= 0 && row.token < weights_.embedding->outputs(),
            "a token is outside the vocabulary");
  }
  pass_.hidden.reserve<float>(pass_.count() * pass_.width);
  pass_.for_each_row("embed", 4 * pass_.width, [&](int row) {
    float* stream = pass_.stream(row);
    weights_.embedding->unpack(pass_.rows[row].token, stream);
    for (size_t i = 0; i < pass_.width; ++i) stream[i] *= weights_.embedding_scale;
  });
}

void Model::copy_out(const Taps& taps, size_t block) const {
  size_t width = pass_.width, count = taps.each.size();
  for (size_t t = 0; t < count; ++t) {
    if (taps.each[t].block != block) continue;
    pass_.for_each_row("tap", 2 * width, [&](int row) {
      float* copy = taps.out + (pass_.rows[row].index * count + t) * width;
      std::copy_n(pass_.stream(row), width, copy);
      pass_.normalised(copy, taps.each[t].norm, copy);
    });
  }
}

void Model::make_layer_inputs(const LayerInputs& w) {
  size_t size = pass_.layer_inputs;
  float* projected = pass_.projected.reserve<float>(pass_.count() * size);
  float* inputs = pass_.inputs.reserve<float>(pass_.count() * size);
  pass_.project_stream({w.projection}, {}, projected, size);
  pass_.for_each_row("embed", 4 * size, [&](int row) {
    float *input = inputs + row * size, *other = projected + row * size;
    w.table->unpack(pass_.rows[row].token, input);
    for (size_t i = 0; i < size; ++i) other[i] *= w.projection_scale;
    for (size_t i = 0; i < size; i += w.norm.size()) pass_.normalised(other + i, w.norm, other + i);
    for (size_t i = 0; i < size; ++i) input[i] = input[i] * w.scale + other[i];
  });
}

void Model::run(const ResidualBlock& block, bool drops) {
  auto run_branch = [&](const ResidualBranch& branch, float* out, bool accumulate) {
    Flow flow{branch.before, out, accumulate, drops};
    std::visit([&](const auto& part) { part.run(pass_, flow); }, branch.part);
  };
  if (!pass_.count()) return;
  const std::vector<ResidualBranch>& branches = block.branches;
  bool plain = block.after.empty() && block.scale == 1 && block.carry == 1;
  if (plain && branches.size() == 1 && branches[0].after.empty()) {
    return run_branch(branches[0], pass_.stream(0), true);
  }
  size_t width = pass_.width, each = pass_.count() * width;
  float* results = results_.reserve<float>(branches.size() * each);
  for (size_t b = 0; b < branches.size(); ++b) run_branch(branches[b], results + b * each, false);
  pass_.for_each_row("residual", (branches.size() + 2) * width, [&](int row) {
    float *sum = results + row * width, *stream = pass_.stream(row);
    for (size_t b = 0; b < branches.size(); ++b) {
      float* result = sum + b * each;
      pass_.normalised(result, branches[b].after, result);
      for (size_t i = 0; i < width && b; ++i) sum[i] += result[i];
    }
    pass_.normalised(sum, block.after, sum);
    for (size_t i = 0; i < width; ++i) stream[i] = block.carry * (stream[i] + block.scale * sum[i]);
  });
}

}  // namespace specrouter

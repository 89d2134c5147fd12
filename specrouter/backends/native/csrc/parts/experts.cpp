// Rows are grouped by expert, so that a pass reads each expert once. A row then adds up its own
// experts' results, the likeliest first, whatever other rows chose.
#include <algorithm>
#include <cmath>
#include <utility>

#include "parts.h"

namespace specrouter {
namespace {

struct Choice {
  int expert;
  float share;
  int place;  // Among all the choices, once they are grouped.
};

// The places [first, first + count).
struct Group {
  const Mlp* expert;
  int first, count;
};

struct Mixing {
  const Experts& w;
  Pass& pass;
  size_t width = w.experts[0].down->outputs();  // Of what an expert reads and gives.
  std::vector<Choice> choices = std::vector<Choice>(size_t(pass.count()) * w.chosen);
  std::vector<Group> groups{};
  std::vector<int> row_at{};  // By place.

  // Turns scores into weights, none below zero. Returns what divides a weight to give its share.
  float weigh(float* scores, int count) const {
    if (w.scoring == Scoring::sigmoid) {
      for (int e = 0; e < count; ++e) scores[e] = 1 / (1 + std::exp(-scores[e]));
      return 1;
    }
    float top = *std::max_element(scores, scores + count), all = 0;
    for (int e = 0; e < count; ++e) all += scores[e] = std::exp(scores[e] - top);
    return all;
  }

  // Ties go to the lower number. NaN chooses some expert, and shows in its share.
  void choose(float* scores, Choice* choices) const {
    int count = int(w.experts.size());
    float all = weigh(scores, count), kept = 1e-20f;  // Sigmoids may all be zero.
    for (int i = 0; i < w.chosen; ++i) {
      int best = 0;
      for (int e = 1; e < count; ++e) {
        if (scores[e] + w.preferences[e] > scores[best] + w.preferences[best]) best = e;
      }
      choices[i] = {best, scores[best], 0};
      kept += std::exchange(scores[best], -INFINITY);
    }
    for (int i = 0; i < w.chosen; ++i) {
      choices[i].share *= w.scales[choices[i].expert] / (w.normalised ? kept : all);
    }
  }

  void route(const float* inputs) {
    size_t stride = w.router->padded_outputs();
    float* scores = pass.projected.reserve<float>(pass.count() * stride);
    pass.project(*w.router, inputs, pass.width, scores, stride, false);
    pass.for_each_row("choose", (8 + w.chosen) * w.experts.size(),
                      [&](int row) { choose(scores + row * stride, &choices[row * w.chosen]); });

    std::vector<int> order(choices.size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = int(i);
    std::ranges::stable_sort(order, {}, [&](int i) { return choices[i].expert; });
    for (int place = 0; int i : order) {
      const Mlp* expert = &w.experts[choices[i].expert];
      if (groups.empty() || groups.back().expert != expert) groups.push_back({expert, place, 0});
      ++groups.back().count;
      row_at.push_back(i / w.chosen);
      choices[i].place = place++;
    }
  }

  // Each group's rows, times its matrix(expert). encode(place, row in the group, rows, to) is about
  // as much work as `cost` bytes for each input.
  template <class Of, class Encode>
  void project(const Of& matrix, float* out, size_t stride, size_t cost, const Encode& encode) {
    const Matrix& like = matrix(w.experts[0]);
    int places = int(choices.size()), count = int(groups.size()), panels = like.panels();
    std::byte* encoded = pass.encoded.reserve<std::byte>(like.encoded_bytes(places));
    pass.cpu.threads.for_each({"encode", count, cost * places * like.inputs()}, [&](int task, int) {
      const Group& g = groups[task];
      for (int i = 0; i < g.count; ++i) {
        encode(g.first + i, i, g.count, encoded + like.encoded_bytes(g.first));
      }
    });
    Loop loop{"experts", count * panels, count * like.cost(places / std::max(count, 1))};
    pass.cpu.threads.for_each(loop, [&](int task, int) {
      const Group& g = groups[task / panels];
      matrix(*g.expert).multiply_panel(task % panels, encoded + like.encoded_bytes(g.first),
                                       g.count, out + g.first * stride, stride, false);
    });
  }

  // A row is encoded once, and copied to each of its experts.
  void project_inputs(size_t part, const float* inputs, float* out, size_t stride) {
    const Matrix& like = *w.experts[0].gate_up[part];
    std::byte* alone = pass.spare.reserve<std::byte>(like.encoded_bytes(pass.count()));
    pass.for_each_row("encode", width, [&](int row) {
      like.encode_row(inputs + row * width, 0, 1, alone + like.encoded_bytes(row), 0,
                      like.inputs());
    });
    project([&](const Mlp& expert) -> Matrix& { return *expert.gate_up[part]; }, out, stride, 1,
            [&](int place, int row, int rows, std::byte* to) {
              like.copy_row(alone + like.encoded_bytes(row_at[place]), row, rows, to);
            });
  }

  void project_outputs(float* projected, size_t stride, float* out) {
    const Mlp& like = w.experts[0];
    int inner = like.down->inputs();
    project([](const Mlp& expert) -> Matrix& { return *expert.down; }, out, width,
            2 * kEncodingCost,
            [&](int place, int row, int rows, std::byte* to) {
              float* gate = projected + place * stride;
              pass.cpu.kernels.gate(like.activation, gate, gate + inner, inner, gate);
              like.down->encode_row(gate, row, rows, to, 0, inner);
            });
  }

  void mix(const float* results, float* outs, bool accumulate) const {
    pass.for_each_row("mix", w.chosen * width / 2, [&](int row) {
      float* out = outs + row * width;
      if (!accumulate) std::fill_n(out, width, 0.0f);
      for (int i = row * w.chosen; i < (row + 1) * w.chosen; ++i) {
        const float* result = results + choices[i].place * width;
        float share = choices[i].share;
        for (size_t d = 0; d < width; ++d) out[d] += share * result[d];
      }
    });
  }
};

}  // namespace

void Experts::check(const Pass& pass) const {
  require(chosen > 0 && size_t(chosen) <= experts.size() && scales.size() == experts.size() &&
              preferences.size() == experts.size() &&
              pass.fits(router, experts.size(), pass.width) && pass.fits(router_norm, pass.width),
          "a layer's router does not fit its experts");
  size_t width = latent.empty() || !latent[0] ? pass.width : latent[0]->outputs();
  require(latent.empty() || (latent.size() == 2 && pass.fits(latent[0], width, pass.width) &&
                             pass.fits(latent[1], pass.width, width)),
          "a layer's latent space does not fit the model");
  auto alike = [](const Shared& a, const Shared& b) {
    return a->format() == b->format() && a->outputs() == b->outputs() && a->inputs() == b->inputs();
  };
  for (const Mlp& expert : experts) {
    require(expert.fits(pass, width), "an expert's weights do not have the shapes of the model");
    require(std::ranges::equal(expert.gate_up, experts[0].gate_up, alike) &&
                alike(expert.down, experts[0].down) && !expert.gated,
            "a layer's experts differ in their shapes or types");
  }
}

void Experts::run(Pass& pass, Flow flow) const {
  Mixing mixing{*this, pass};
  const float* inputs = pass.normalised_stream(router_norm.empty() ? flow.norm : router_norm);
  mixing.route(inputs);
  if (!router_norm.empty()) inputs = pass.normalised_stream(flow.norm);
  size_t places = mixing.choices.size(), width = mixing.width;
  size_t stride = size_t(2) * experts[0].down->inputs() + kWidestPanel;
  float* projected = pass.projected.reserve<float>(places * stride);
  float* results = pass.mixed.reserve<float>(places * width);
  if (!latent.empty()) {  // These are encoded before any result takes their place.
    pass.project(*latent[0], inputs, pass.width, results, width, false);
    inputs = results;
  }
  for (size_t part = 0, column = 0; part < experts[0].gate_up.size(); ++part) {
    mixing.project_inputs(part, inputs, projected + column, stride);
    column += experts[0].gate_up[part]->outputs();
  }
  mixing.project_outputs(projected, stride, results);
  if (latent.empty()) return mixing.mix(results, flow.out, flow.accumulate);
  float* sums = pass.projected.reserve<float>(pass.count() * width);
  mixing.mix(results, sums, false);
  pass.project(*latent[1], sums, width, flow.out, pass.width, flow.accumulate);
}

}  // namespace specrouter

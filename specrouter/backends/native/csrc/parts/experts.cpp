// Rows are grouped by expert, so that a pass reads each expert once. A row then adds up its own
// experts' results, the likeliest first, whatever other rows chose.
#include <algorithm>
#include <cmath>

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
  std::vector<Choice> choices = std::vector<Choice>(size_t(pass.count()) * w.chosen);
  std::vector<Group> groups{};
  std::vector<int> group_at{}, row_at{};  // By place.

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
      float* best = std::max_element(scores, scores + count);
      choices[i] = {int(best - scores), *best, 0};
      kept += *best;
      *best = -1;
    }
    for (int i = 0; i < w.chosen; ++i) {
      choices[i].share *= w.scales[choices[i].expert] / (w.normalised ? kept : all);
    }
  }

  void route(const Gains& norm) {
    size_t stride = w.router->padded_outputs();
    float* scores = pass.projected.reserve<float>(pass.count() * stride);
    pass.project_stream({w.router}, norm, scores, stride);
    pass.cpu.threads.for_each(pass.count(), [&](int row, int) {
      choose(scores + row * stride, &choices[row * w.chosen]);
    });

    std::vector<int> order(choices.size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = int(i);
    std::ranges::stable_sort(order, {}, [&](int i) { return choices[i].expert; });
    for (int place = 0; int i : order) {
      const Mlp* expert = &w.experts[choices[i].expert];
      if (groups.empty() || groups.back().expert != expert) groups.push_back({expert, place, 0});
      ++groups.back().count;
      group_at.push_back(int(groups.size()) - 1);
      row_at.push_back(i / w.chosen);
      choices[i].place = place++;
    }
  }

  // One loop for all the groups, each with its matrix(expert) and the rows that source(place)
  // gives.
  template <class Of, class Source>
  void project(const Of& matrix, float* out, size_t stride, const Source& source) {
    const Matrix& like = matrix(w.experts[0]);
    int places = int(choices.size()), panels = like.panels();
    std::byte* encoded = pass.encoded.reserve<std::byte>(like.encoded_bytes(places));
    pass.cpu.threads.for_each(places, [&](int place, int) {
      const Group& g = groups[group_at[place]];
      like.encode(source(place), place - g.first, g.count, encoded + like.encoded_bytes(g.first));
    });
    pass.cpu.threads.for_each(int(groups.size()) * panels, [&](int task, int) {
      const Group& g = groups[task / panels];
      matrix(*g.expert).multiply_panel(task % panels, encoded + like.encoded_bytes(g.first),
                                       g.count, out + g.first * stride, stride, false);
    });
  }
};

}  // namespace

void Experts::check(const Pass& pass) const {
  require(chosen > 0 && size_t(chosen) <= experts.size() && scales.size() == experts.size() &&
              pass.fits(router, experts.size(), pass.width) && pass.fits(router_norm, pass.width),
          "a layer's router does not fit its experts");
  auto alike = [](const Shared& a, const Shared& b) {
    return a->format() == b->format() && a->outputs() == b->outputs() && a->inputs() == b->inputs();
  };
  for (const Mlp& expert : experts) {
    expert.check(pass);
    require(std::ranges::equal(expert.gate_up, experts[0].gate_up, alike) &&
                alike(expert.down, experts[0].down) && !expert.gated,
            "a layer's experts differ in their shapes or types");
  }
}

void Experts::run(Pass& pass, Flow flow) const {
  Mixing mixing{*this, pass};
  mixing.route(router_norm.empty() ? flow.norm : router_norm);
  int inner = experts[0].down->inputs();
  size_t places = mixing.choices.size(), width = pass.width;
  size_t stride = size_t(2) * inner + kWidestPanel;
  float* inputs = pass.spare.reserve<float>(pass.count() * width);
  float* projected = pass.projected.reserve<float>(places * stride);
  float* results = pass.mixed.reserve<float>(places * width);
  std::vector<const float*> read(pass.count());
  pass.cpu.threads.for_each(pass.count(), [&](int row, int) {
    read[row] = pass.normalised(pass.stream(row), flow.norm, inputs + row * width);
  });

  for (size_t part = 0, column = 0; part < experts[0].gate_up.size(); ++part) {
    mixing.project([&](const Mlp& expert) -> Matrix& { return *expert.gate_up[part]; },
                   projected + column, stride,
                   [&](int place) { return read[mixing.row_at[place]]; });
    column += experts[0].gate_up[part]->outputs();
  }
  mixing.project([](const Mlp& expert) -> Matrix& { return *expert.down; }, results, width,
                 [&](int place) {
                   float* gate = projected + place * stride;
                   pass.cpu.kernels.gate(experts[0].activation, gate, gate + inner, inner, gate);
                   return gate;
                 });
  pass.cpu.threads.for_each(pass.count(), [&](int row, int) {
    float* out = flow.out + row * width;
    if (!flow.accumulate) std::fill_n(out, width, 0.0f);
    for (int i = row * chosen; i < (row + 1) * chosen; ++i) {
      const float* result = results + mixing.choices[i].place * width;
      for (size_t d = 0; d < width; ++d) out[d] += mixing.choices[i].share * result[d];
    }
  });
}

}  // namespace specrouter

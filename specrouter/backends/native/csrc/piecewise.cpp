#include "piecewise.h"

#include <algorithm>

#include "logits.h"

namespace specrouter {

Piecewise::Piecewise(std::shared_ptr<Cpu> cpu, Stores stores, std::vector<Rope> ropes,
                     float epsilon, int earliest, int lead, bool sees_ahead)
    : cpu_(std::move(cpu)), pass_{*cpu_, std::move(stores), 0, epsilon, std::move(ropes), 0} {
  require(earliest >= 0 && earliest < kPageSize, "attention must reach the first page");
  pass_.earliest = earliest;
  pass_.lead = lead;
  pass_.sees_ahead = sees_ahead;
}

Result Piecewise::attend(const SelfAttention& part, Given inputs, const std::vector<Span>& spans) {
  CpuLock lock(*cpu_);
  take(inputs);
  pass_.begin(spans, part.window, false);
  require(pass_.rows.size() == inputs.rows, "the spans and the inputs differ in their rows");
  pass_.attended = part.output->outputs();
  require(size_t(part.output->padded_outputs()) <= inputs.width, "attention widens its rows");
  return run(part);
}

Result Piecewise::feed(const Mlp& part, Given inputs) {
  CpuLock lock(*cpu_);
  take(inputs);
  return run(part);
}

Result Piecewise::mix(const Experts& part, Given inputs) {
  CpuLock lock(*cpu_);
  take(inputs);
  return run(part);
}

Result Piecewise::multiply(const Shared& matrix, Given inputs, std::vector<std::vector<int>> texts,
                           int frequent, float never) {
  CpuLock lock(*cpu_);
  take(inputs);
  require(pass_.fits(matrix, matrix->outputs(), inputs.width), "a matrix does not fit its inputs");
  texts.resize(inputs.rows);
  std::vector<Span> spans(inputs.rows);
  for (size_t row = 0; row < inputs.rows; ++row) {
    spans[row].text = std::move(texts[row]);
    pass_.rows[row].span = &spans[row];
  }
  size_t stride = matrix->padded_outputs();
  std::unique_ptr<float[]> out(new float[inputs.rows * stride]);
  compute_logits(pass_, *matrix, {}, 0, frequent, never, out.get());
  return {std::move(out), inputs.rows, size_t(matrix->outputs()), stride};
}

void Piecewise::take(Given inputs) {
  require(inputs.width % 32 == 0, "rows must be a multiple of 32 wide");
  size_t size = inputs.rows * inputs.width;
  pass_.width = pass_.attended = inputs.width;
  pass_.rows.assign(inputs.rows, {});
  std::copy_n(inputs.values, size, pass_.hidden.reserve<float>(size));
}

template <class Kind>
Result Piecewise::run(const Kind& part) {
  part.check(pass_);
  std::unique_ptr<float[]> out(new float[pass_.count() * pass_.width]);
  if (pass_.count()) part.run(pass_, {{}, out.get(), false, true});
  return {std::move(out), size_t(pass_.count()), pass_.attended, pass_.width};
}

}  // namespace specrouter

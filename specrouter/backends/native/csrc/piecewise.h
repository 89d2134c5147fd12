// Runs parts one at a time, on rows that Python gives. A draft head is made of a few such calls.
#pragma once

#include "parts/parts.h"

namespace specrouter {

struct Given {
  const float* values;  // [row][width]
  size_t rows, width;
};

struct Result {
  std::unique_ptr<float[]> values;  // [row][stride]
  size_t rows, width, stride;
};

class Piecewise {
 public:
  // `earliest` and `lead` are described in pass.h.
  Piecewise(std::shared_ptr<Cpu> cpu, Stores stores, std::vector<Rope> ropes, float epsilon,
            int earliest, int lead, bool sees_ahead);

  // Takes a row for each of the spans', and gives one for each that is wanted.
  Result attend(const SelfAttention& part, Given inputs, const std::vector<Span>& spans);
  Result feed(const Mlp& part, Given inputs);
  Result mix(const Experts& part, Given inputs);
  // With a text for each row, as `Model::forward` scores. With none, the whole product.
  Result multiply(const Shared& matrix, Given inputs, std::vector<std::vector<int>> texts,
                  int frequent, float never);

 private:
  void take(Given inputs);
  template <class Kind>
  Result run(const Kind& part);

  std::shared_ptr<Cpu> cpu_;
  Pass pass_;
};

}  // namespace specrouter

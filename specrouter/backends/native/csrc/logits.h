// The last product of a pass, which a drafter may spend on the likely tokens alone.
#pragma once

#include "pass.h"

namespace specrouter {

// Writes [row][lm_head.padded_outputs()], as `Model::forward` describes. `cap` may be 0.
void compute_logits(Pass& pass, const Matrix& lm_head, const Gains& norm, float cap, int frequent,
                    float never, float* logits);

}  // namespace specrouter

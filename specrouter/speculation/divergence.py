"""How far a drafter's distribution lies from its verifier's."""

from typing import NamedTuple

from specrouter.models.arrays import beside, namespace
from specrouter.models.executor import Array
from specrouter.speculation.sampling import Sampling


class Divergence(NamedTuple):
    total_variation: float  # When greedy: 1 if the top tokens differ, else 0.
    kl: float  # KL(verifier ‖ drafter) in nats. When greedy: at temperature 1.


def divergence(drafter: Array, verifier: Array, sampling: Sampling) -> Divergence:
    """From two rows of logits, before penalties and filters: after them the KL is infinite."""
    xp = namespace(verifier)
    temperature = 1.0 if sampling.greedy else sampling.temperature
    p, log_p = _distribution(verifier, temperature)
    q, log_q = _distribution(beside(drafter, verifier), temperature)
    kl = max(0.0, float((p * (log_p - log_q)).sum()))
    if sampling.greedy:
        return Divergence(float(int(p.argmax()) != int(q.argmax())), kl)
    return Divergence(min(1.0, float(xp.abs(p - q).sum()) / 2), kl)


def _distribution(logits: Array, temperature: float) -> tuple[Array, Array]:
    xp = namespace(logits)
    shifted = (logits - logits.max()) / temperature
    weights = xp.exp(shifted)
    total = weights.sum()
    return weights / total, shifted - xp.log(total)

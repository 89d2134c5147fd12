"""How far a drafter's distribution lies from its verifier's."""

from typing import NamedTuple

from specrouter.models.arrays import log_softmax, namespace
from specrouter.models.executor import Array


class Divergence(NamedTuple):
    total_variation: float  # When greedy: 1 if the top tokens differ, else 0.
    kl: float  # KL(verifier ‖ drafter) in nats. When greedy: at temperature 1.


def divergences(drafter: Array, verifier: Array, temperature: float) -> tuple[Array, Array]:
    """Both for each row of logits, before penalties and filters: after them the KL is infinite."""
    xp = namespace(verifier)
    log_p, log_q = (log_softmax(logits / (temperature or 1)) for logits in (verifier, drafter))
    p = xp.exp(log_p)
    kl = xp.clip(xp.where(p > 0, p * (log_p - log_q), 0).sum(-1), 0, 1e4)
    if not temperature:
        return verifier.argmax(-1) != drafter.argmax(-1), kl
    return xp.clip(xp.abs(p - xp.exp(log_q)).sum(-1) / 2, 0, 1), kl

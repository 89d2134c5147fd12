"""Tells whoever starts a pool what will draft for its target, and why."""

import logging

from specrouter.models.placement import HeadPlacement, Placement
from specrouter.models.pool import Pool

log = logging.getLogger(__name__)


def log_drafters(pool: Pool) -> None:
    *drafters, target = pool.models.values()
    for model in drafters:
        placement = model.placement
        share = placement.read_bytes / target.placement.read_bytes
        log.info(
            "Drafter %s: %s. A pass reads %.0f%% as much as the target's%s",
            *(placement.spec.name, _reason(placement), 100 * share),
            ", and its drafts are translated from another tokenizer" * bool(model.bridge),
        )
    if not drafters:
        log.info(
            "No model drafts for %s: %s. Only text that repeats the prompt or an earlier answer "
            "will be faster. To add a small model of the same family, use --draft",
            pool.target,
            "you named none, and no small relative or head of it is on this machine"
            if pool.spec.open_to_drafters
            else "those that were named were left out"
            if pool.spec.drafters
            else "its pool names none",
        )


def _reason(placement: Placement) -> str:
    spec = placement.spec
    if spec.from_target:
        what = f"the target's first {spec.layers} layers" if spec.layers else "a copy of the target"
        rounded = f", rounded to {spec.quantization}" * (spec.quantization != "none")
        return what + rounded + ", made because you named no drafter" * spec.automatic
    if isinstance(placement, HeadPlacement):
        origin = "that came with it" if spec.automatic else "that you named"
        return f"a head {origin}, which guesses from the target's hidden states"
    if spec.automatic:
        return f"a small relative of the target, found in {spec.model}"
    return "a model that you or the pool's file named"

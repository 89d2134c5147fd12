"""The drafters that a pool has, by name."""

from collections.abc import Callable
from typing import NamedTuple

from specrouter.models.pool import Pool
from specrouter.names import ARCHIVE, NGRAM, PREDICTION
from specrouter.speculation.drafters.drafter import Drafter, DrafterInputs
from specrouter.speculation.drafters.foreign import ForeignDrafter
from specrouter.speculation.drafters.head import HeadDrafter
from specrouter.speculation.drafters.lookup import LookupDrafter
from specrouter.speculation.drafters.model import ModelDrafter


class Kind(NamedTuple):
    begin: Callable[[DrafterInputs], Drafter]
    standing: bool  # Any request can use it, so it is probed, and planned below the models too.


# Those without weights. Every pool has them, and they can only start a chain.
WEIGHTLESS = {
    NGRAM: Kind(LookupDrafter.of_own_text, standing=True),
    PREDICTION: Kind(LookupDrafter.of_prediction, standing=False),
    ARCHIVE: Kind(LookupDrafter.of_archive, standing=False),
}
STANDING = tuple(name for name, kind in WEIGHTLESS.items() if kind.standing)


def levels_of(pool: Pool) -> list[str]:
    """Every name that a chain may hold, in order."""
    return [*_weightless(pool), *pool.models]


def begin_drafters(pool: Pool, inputs: DrafterInputs) -> dict[str, Drafter]:
    drafters = {name: WEIGHTLESS[name].begin(inputs) for name in _weightless(pool)}
    for name, model in pool.models.items():
        if model.bridge:
            drafters[name] = ForeignDrafter(name, model.context, inputs, model.bridge)
        elif model.head:
            drafters[name] = HeadDrafter(name, model.context, inputs, model.head.depth)
        elif name != pool.target:
            drafters[name] = ModelDrafter(name, model.context, inputs)
    return drafters


def _weightless(pool: Pool) -> list[str]:
    return [name for name in WEIGHTLESS if name not in pool.models]

"""Who decides a request's speculation: the operator, the request or the planner."""

from collections.abc import Container

from specrouter.engine.request import Speculation


def effective(pin: Speculation, asked: Speculation | None, unusable: Container[str]) -> Speculation:
    """The operator's "off" wins, then the request's own field, then the pin.

    Drafters that the request cannot use drop out of a pinned chain.
    """
    is_off = pin.chain is not None and len(pin.chain) == 1
    chosen = pin if is_off or asked is None else asked
    if chosen.chain is None:
        return chosen
    kept = [level for level, name in enumerate(chosen.chain) if name not in unusable]
    lengths = chosen.lengths and tuple(chosen.lengths[level] for level in kept[:-1])
    return Speculation(tuple(chosen.chain[level] for level in kept), lengths)

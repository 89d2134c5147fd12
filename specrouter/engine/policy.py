"""Who decides a request's speculation: the operator, the request or the planner."""

from collections.abc import Container
from dataclasses import dataclass, field

from specrouter.engine.request import Request, Speculation


@dataclass(frozen=True)
class Policy:
    """The operator's part."""

    pin: Speculation = field(default_factory=Speculation)
    share: float = 1.0  # Of the requests that leave it to the operator, those that speculate.

    @property
    def is_off(self) -> bool:
        return self.pin.is_off or not self.share

    def decide(self, request: Request, target: str, unusable: Container[str] = ()) -> Speculation:
        """The operator's "off" wins, then the request's own field, then the share, then the pin.

        Drafters that the request cannot use drop out of a pinned chain.
        """
        if self.is_off or (request.speculation is None and request.ticket >= self.share):
            return Speculation((target,))
        chosen = request.speculation or self.pin
        if chosen.chain is None:
            return chosen
        kept = [level for level, name in enumerate(chosen.chain) if name not in unusable]
        lengths = chosen.lengths and tuple(chosen.lengths[level] for level in kept[:-1])
        return Speculation(tuple(chosen.chain[level] for level in kept), lengths)

"""Who decides a request's speculation: the operator, the request or the planner."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from specrouter.engine.request import Request, Speculation
from specrouter.errors import RequestError
from specrouter.models.pool import Pool
from specrouter.routing.cost import MAX_LENGTH
from specrouter.speculation.drafters.roster import levels_of


@dataclass(frozen=True)
class Policy:
    """The operator's part."""

    pin: Speculation = field(default_factory=Speculation)
    share: float = 1.0  # Of the requests that leave it to the operator, those that speculate.
    guard_reason: str | None = None  # Why the share is 0, if the guard made it so.

    @property
    def is_off(self) -> bool:
        return self.pin.is_off or not self.share

    @property
    def why_off(self) -> str:
        """Every cause, since lifting only one of two changes nothing."""
        causes = ["the operator has turned speculation off"] if self.pin.is_off else []
        if self.guard_reason:
            causes.append(f"the guard set the share to 0 in a red zone ({self.guard_reason})")
        elif not self.share:
            causes.append("the share of requests that speculate is set to 0")
        return ", and ".join(causes)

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


def parse_speculation(value: object, pool: Pool) -> Speculation:
    def refuse(problem: str) -> RequestError:
        return RequestError(f"speculation {problem}", "speculation")

    if value in ("auto", "off"):
        return Speculation((pool.target,) if value == "off" else None)
    chain = value.get("chain") if isinstance(value, Mapping) else None
    if not isinstance(value, Mapping) or not isinstance(chain, list | tuple) or not chain:
        raise refuse('must be "auto", "off" or {"chain": [...], "lengths": [...]}')
    order = levels_of(pool)
    if not all(name in order for name in chain):
        raise refuse(f"names a model that is not in the pool; it has {', '.join(order)}")
    if chain[-1] != pool.target:
        raise refuse(f"needs a chain that ends with the target, {pool.target}")
    if list(chain) != [name for name in order if name in chain]:
        raise refuse(f"needs each model once, cheapest first: {', '.join(order)}")
    if lookups := [name for name in chain[1:] if name not in pool.models or name in pool.heads]:
        raise refuse(f"can have {lookups[0]} only at the start of its chain")
    if (lengths := value.get("lengths")) is None:
        return Speculation(tuple(chain))
    if not isinstance(lengths, list | tuple) or len(lengths) != len(chain) - 1:
        raise refuse(f"needs one length for each drafter, so {len(chain) - 1} for this chain")
    if not all(type(length) is int and 1 <= length <= MAX_LENGTH for length in lengths):
        raise refuse(f"needs lengths that are whole numbers from 1 to {MAX_LENGTH}")
    return Speculation(tuple(chain), tuple(lengths))

"""Who runs in a round, and with how many rows. It decides, with no model and no clock.

Each choice of a request is one claim. Keys take turns, and within a key so do requests, so the
200 choices of one request weigh no more than another's single one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, Protocol

# With fewer rows than this, a pass is nearly all fixed cost.
_FEWEST_ROWS = 4


class Pages(Protocol):
    """The target's pages for one claim's tokens."""

    @property
    def count(self) -> int: ...

    def cached(self, index: int) -> int | None:
        """The one at this index, if the prefix cache has it."""

    def found(self) -> Collection[int]:
        """Those that it holds, or would take from the cache. That may mean a look-up for each."""


class Claim(NamedTuple):
    """To a place among those that run."""

    key: Hashable  # The client's API key,
    request: Hashable  # and which of its requests this is a choice of.
    running: bool
    pages: Pages
    local: int = 0  # The local pages that it must be promised.


class Demand(NamedTuple):
    """For rows, by a claim that has a place."""

    key: Hashable
    request: Hashable
    rows: int  # Those that the target has yet to compute,
    row_ms: float  # and what each adds to a pass.
    streaming: bool = False  # Its answer has begun, and its one row gives the next token.
    next_page: bytes | None = None  # Demands that name the same page can share one computation.


def admit(claims: Sequence[Claim], pages: int, places: int, local: int = 0) -> list[int]:
    """The indices of the claims that run, best placed first. All others give up their pages.

    `claims` are in their order in the queue. Each alone fits the pages that there are. A waiting
    claim's pages are all looked up only when it is likely to get a place, and at most once in vain.
    """
    ranked = _ranked(claims)
    best = [claims[index] for index in ranked[:places]]
    if sum(c.pages.count for c in best) <= pages and sum(c.local for c in best) <= local:
        return ranked[:places]  # They fit even if they share no page.
    admitted: list[int] = []
    held, refused = set[int](), set[Hashable]()
    room, local_room, looked_in_vain = pages, local, False
    for index in ranked:
        if len(admitted) == places:
            break
        claim = claims[index]
        most, most_local = room, local_room
        if refused and not claim.running:
            if claim.request in refused:
                continue
            # A large claim that passed a refused one would soon lose its pages and its work to it.
            most, most_local = min(room, pages // places), min(local_room, local // places)
        # It fits only if it shares this many pages. Those would be its first, so one tells.
        excess = claim.pages.count - most
        if claim.local <= most_local and (
            claim.running
            or excess <= 0
            or (not looked_in_vain and claim.pages.cached(excess - 1) in held)
        ):
            found = claim.pages.found()
            if (needed := claim.pages.count - len(held.intersection(found))) <= most:
                admitted.append(index)
                held.update(found)
                room -= needed
                local_room -= claim.local
                continue
            looked_in_vain |= not claim.running
        refused.add(claim.request)
    return admitted


def share_rows(demands: Sequence[Demand], budget_ms: float) -> tuple[list[int], float]:
    """Each demand's rows, which may be none, and the time left. The best placed comes first."""
    rows, streams = [0] * len(demands), set[Hashable]()
    by_key = defaultdict[Hashable, list[int]](list)
    for index, demand in enumerate(demands):
        if demand.streaming and demand.request not in streams:
            streams.add(demand.request)
            rows[index] = 1  # No request's stream ever misses a round.
        else:
            by_key[demand.key].append(index)
    # What a modest key leaves of its equal part goes to the others.
    modest_first = sorted(by_key.values(), key=lambda each: sum(_ms(demands[i]) for i in each))
    for served, indices in enumerate(modest_first):
        budget_ms -= _serve(demands, indices, budget_ms / (len(by_key) - served), rows)
    return rows, max(0, budget_ms)


def sent_back(queue: Sequence[Claim], ended: int) -> list[int]:
    """The queue's order once a claim has had its turn.

    What waited behind it, of the same key, goes to the back, and its own request's choices last.
    A claim moves back only for those that were ahead of it, so it does reach the front.
    """

    def debt(index: int) -> int:
        claim, done = queue[index], queue[ended]
        owes = index > ended and not claim.running and claim.key == done.key
        return owes * (1 + (claim.request == done.request))

    return sorted((index for index in range(len(queue)) if index != ended), key=debt)


def _ranked(claims: Sequence[Claim]) -> list[int]:
    """Every key's first claim, then every key's second, and so on."""

    def turns(order: Sequence[int], field: str) -> dict[int, int]:
        seen, turn = Counter[Hashable](), {}
        for index in order:
            owner = getattr(claims[index], field)
            turn[index] = seen[owner]
            seen[owner] += 1
        return turn

    queue = range(len(claims))
    in_key = turns(sorted(queue, key=turns(queue, "request").__getitem__), "key")
    return sorted(queue, key=in_key.__getitem__)


def _serve(demands: Sequence[Demand], indices: list[int], ms: float, rows: list[int]) -> float:
    """Adds one key's rows, and returns their time.

    Half goes to the best placed, so that a long prompt ends. The rest goes to the requests with
    the least left to do, so that a short one does not wait for it.
    """
    left = defaultdict[Hashable, float](float)
    for index in indices:
        left[demands[index].request] += _ms(demands[index])
    shortest_first = sorted(indices, key=lambda index: left[demands[index].request])

    spent = 0.0
    computing: dict[bytes, int] = {}
    for order, allowance in ((indices, ms / 2), (shortest_first, ms)):
        for index in order:
            demand = demands[index]
            affordable = max(int((allowance - spent) / demand.row_ms), 0 if spent else _FEWEST_ROWS)
            count = min(demand.rows - rows[index], affordable)
            if count and (
                not demand.next_page or computing.setdefault(demand.next_page, index) == index
            ):
                rows[index] += count
                spent += count * demand.row_ms
    return spent


def _ms(demand: Demand) -> float:
    return demand.rows * demand.row_ms

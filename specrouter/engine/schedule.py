"""Who runs in a round, and with how many rows. Numbers in, grants out: no model and no clock.

Each choice of a request is one claim. Keys take turns, and within a key so do requests, so the
200 choices of one request weigh no more than another's single one.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

# With fewer rows than this, a pass is nearly all fixed cost.
_FEWEST_ROWS = 4


class Claim(NamedTuple):
    key: Hashable  # The client's API key,
    request: Hashable  # and which of its requests this is a choice of.
    running: bool
    pages: Collection[int]  # The target's pages that it holds, or would find in the cache,
    missing: int  # and how many more its tokens need.
    rows: int  # Those that the target has yet to compute,
    row_ms: float  # and what each adds to a pass.
    streaming: bool = False  # Its answer has begun, and its one row gives the next token.
    next_page: bytes | None = None  # Claims that name the same page can share one computation.
    near: int = 0  # The near pages that it must be promised.


class Grants(NamedTuple):
    # By index, best placed first: the claims that run, and their rows, which may be none. All
    # others wait, and give up any pages that they hold.
    rows: dict[int, int]
    spare_ms: float


def schedule(
    claims: Sequence[Claim], pages: int, places: int, budget_ms: float, near: int = 0
) -> Grants:
    """`claims` are in their order in the queue. Each alone fits the pages that there are."""
    rows = dict.fromkeys(_seat(claims, pages, near, places), 0)
    streams: dict[Hashable, int] = {}
    for index in rows:
        if claims[index].streaming:
            streams.setdefault(claims[index].request, index)
    rows |= dict.fromkeys(streams.values(), 1)  # No request's stream ever misses a round.

    by_key = defaultdict[Hashable, list[int]](list)
    for index in (index for index in rows if not rows[index]):
        by_key[claims[index].key].append(index)
    # What a modest key leaves of its equal part goes to the others.
    modest_first = sorted(by_key.values(), key=lambda own: sum(_ms(claims[i]) for i in own))
    for served, own in enumerate(modest_first):
        budget_ms -= _serve(claims, own, budget_ms / (len(by_key) - served), rows)
    return Grants(rows, max(0, budget_ms))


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


def _seat(claims: Sequence[Claim], pages: int, near: int, places: int) -> list[int]:
    seated: list[int] = []
    held, room, near_room, blocked = set[int](), pages, near, False
    for index in _ranked(claims):
        if len(seated) == places:
            break
        claim = claims[index]
        needed = claim.missing + len(set(claim.pages) - held)
        # A large claim that passed a blocked one would soon lose its pages, and its work, to it.
        large = needed > pages / places or claim.near > near / places
        if needed > room or claim.near > near_room or (blocked and large and not claim.running):
            blocked = True
        else:
            seated.append(index)
            held.update(claim.pages)
            room -= needed
            near_room -= claim.near
    return seated


def _serve(claims: Sequence[Claim], own: list[int], ms: float, rows: dict[int, int]) -> float:
    """Adds one key's rows, and returns their time.

    Half goes to the best placed, so that a long prompt ends. The rest goes to the requests with
    the least left to do, so that a short one does not wait for it.
    """
    left = defaultdict[Hashable, float](float)
    for index in own:
        left[claims[index].request] += _ms(claims[index])
    shortest_first = sorted(own, key=lambda index: left[claims[index].request])

    spent = 0.0
    computing: dict[bytes, int] = {}
    for order, allowance in ((own, ms / 2), (shortest_first, ms)):
        for index in order:
            claim = claims[index]
            affordable = max(int((allowance - spent) / claim.row_ms), 0 if spent else _FEWEST_ROWS)
            count = min(claim.rows - rows[index], affordable)
            if count and (
                not claim.next_page or computing.setdefault(claim.next_page, index) == index
            ):
                rows[index] += count
                spent += count * claim.row_ms
    return spent


def _ms(claim: Claim) -> float:
    return claim.rows * claim.row_ms

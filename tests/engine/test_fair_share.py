"""The sharing of places and rows on its own, with made-up claims and no model."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrouter.engine.fair_share import Claim, Demand, admit, sent_back, share_rows

PAGES, PAGE = 24, 4


class Asking(NamedTuple):
    """A claim, its pages and its demand in one."""

    key: str
    request: tuple
    running: bool
    held: list
    missing: int
    rows: int
    streaming: bool = False
    next_page: bytes | None = None

    @property
    def count(self):
        return len(self.held) + self.missing

    def cached(self, index):
        return self.held[index] if index < len(self.held) else None

    def found(self):
        return self.held


def claim(key="k", request=0, rows=1, missing=1, running=False, pages=(), **more):
    return Asking(key, (key, request), running, sorted(pages), missing, rows, **more)


def schedule(queue, pages, places, budget):
    """The rows of those that are admitted, by index."""
    admitted = admit([Claim(a.key, a.request, a.running, a) for a in queue], pages, places)
    asking = [queue[index] for index in admitted]
    demands = [Demand(a.key, a.request, a.rows, 1.0, a.streaming, a.next_page) for a in asking]
    return dict(zip(admitted, share_rows(demands, budget)[0], strict=True))


claims = st.lists(
    st.builds(
        claim,
        key=st.sampled_from("abc"),
        request=st.integers(0, 3),
        rows=st.integers(1, 300),
        missing=st.integers(0, PAGES // 2),
        running=st.booleans(),
        pages=st.sets(st.integers(0, PAGES // 2 - 1)),
    ).flatmap(lambda c: st.sampled_from([c, c._replace(rows=1, streaming=True)])),
    min_size=1,
    max_size=20,
)


@settings(max_examples=300)
@given(claims, st.integers(1, 8), st.floats(0, 200))
def test_grants_fit_and_something_always_advances(claims, places, budget):
    rows = schedule(claims, PAGES, places, budget)
    granted = [claims[index] for index in rows]
    shared = {page for claim in granted for page in claim.held}
    assert len(shared) + sum(claim.missing for claim in granted) <= PAGES
    assert len(rows) <= places
    assert all(0 <= count <= claims[index].rows for index, count in rows.items())
    assert rows[0] > 0  # The front of the queue.
    streams = {claim.request for claim in granted if claim.streaming}
    assert streams == {claims[i].request for i in rows if claims[i].streaming and rows[i]}
    assert sum(rows.values()) <= len(streams) + budget + 4 * len({c.key for c in granted})


@dataclass(eq=False)
class Job:
    key: str
    request: int
    length: int
    end: int
    computed: int = 0
    running: bool = False

    def claim(self):
        rows = self.length - self.computed
        missing = -(-self.length // PAGE)
        return claim(self.key, self.request, rows, missing, self.running, streaming=rows == 1)


def run_round(queue, places, budget=12):
    rows = schedule([job.claim() for job in queue], PAGES, places, budget)
    for index, job in enumerate(queue):
        job.running = index in rows
        job.computed = job.computed + rows[index] if job.running else 0
        job.length += job.computed == job.length
    for job in [job for job in queue if job.length > job.end]:
        queue[:] = [queue[i] for i in sent_back([j.claim() for j in queue], queue.index(job))]


@pytest.mark.parametrize("seed", range(40))
def test_nobody_starves_under_traffic_that_never_lets_up(seed):
    rng, queue = random.Random(seed), []
    places, numbers = rng.choice([1, 2, 5]), iter(range(10**6))

    def arrive(longest):
        key, request, length = rng.choice("abc"), next(numbers), rng.randint(1, longest)
        end = rng.randint(length, longest)
        queue.extend(Job(key, request, length, end) for _ in range(rng.choice([1, 1, 3])))

    for _ in range(4):
        arrive(8)
        arrive(PAGES * PAGE)
    watched = set(queue)
    for _ in range(20_000):
        if not watched.intersection(queue):
            return
        if len(queue) < 30:
            arrive(rng.choice([4, 8, 40]))
        run_round(queue, places)
    pytest.fail("a request never ended")


def test_places_go_equally_to_keys_and_then_to_requests():
    queue = [claim("a", 0)] * 50 + [claim("a", 1)] * 50 + [claim("b", n) for n in range(50)]
    seated = Counter(queue[i].request if i < 100 else "b" for i in schedule(queue, 99, 8, 0))
    assert seated == {("a", 0): 2, ("a", 1): 2, "b": 4}


def test_rows_go_equally_to_keys_and_within_one_to_the_oldest_and_the_shortest():
    queue = [claim("a", n, rows) for n, rows in enumerate([900, 800, 10])] + [claim("b", 0, 900)]
    assert schedule(queue, 99, 8, 80) == {0: 20, 1: 10, 2: 10, 3: 40}
    assert schedule([*queue[:3], claim("b", 0, 8)], 99, 8, 80) == {0: 36, 1: 26, 2: 10, 3: 8}


def test_only_a_small_claim_passes_one_that_waits_for_pages():
    queue = [claim(request=n, missing=size) for n, size in enumerate([12, 20, 8, 2])]
    assert list(schedule(queue, PAGES, 8, 9)) == [0, 3]


def test_a_page_is_computed_once_and_counted_once():
    queue = [claim(request=n, rows=9, pages=range(20), next_page=b"x") for n in range(3)]
    assert schedule(queue, PAGES, 8, 99) == {0: 9, 1: 0, 2: 0}

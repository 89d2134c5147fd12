"""The time of an answer under the best plan for each step, chosen in hindsight.

The oracle knows which tokens each drafter will get right, so it never drafts or verifies a wrong
one, and it pays no catch-up. No planner can do that: it shows how much there is to win.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import takewhile

from specrouter.engine.generation import Generation
from specrouter.engine.request import Request
from specrouter.kv.cache import KvCache
from specrouter.kv.transcript import Transcript
from specrouter.models.pool import Pool
from specrouter.names import NGRAM
from specrouter.routing.cost import MAX_LENGTH
from specrouter.sampling.draws import Draw, rows_of
from specrouter.speculation import driver
from specrouter.speculation.drafters.lookup import Lookup
from specrouter.speculation.driver import Call, Job, Work

# For each drafter, cheapest first: at each place in the answer, how many tokens it gets right.
Runs = Mapping[str, Sequence[int]]


def least_ms(runs: Runs, target: str, pass_ms: Callable[[str, int], float]) -> float:
    """For the tokens after the first. `pass_ms` takes a model and a number of rows."""
    levels, length = [*runs, target], len(runs[NGRAM])

    @cache
    def make_ms(level: int, place: int, count: int) -> float:
        """The least time in which a level makes `count` tokens, with any levels below it."""
        name = levels[level]
        if count and name != target and runs[name][place] < count:
            return math.inf
        if not count or name == NGRAM:
            return 0
        return min(
            min(make_ms(below, place, rows - 1) for below in range(level))
            + pass_ms(name, rows)
            + make_ms(level, place + rows, count - rows)
            for rows in range(1, min(count, MAX_LENGTH + 1) + 1)
        )

    for place in reversed(range(1, length)):  # From the end, so that the recursion stays shallow.
        make_ms(len(runs), place, length - place)
    return make_ms(len(runs), 1, length - 1)


def right_runs(pool: Pool, cache: KvCache, request: Request, answer: list[int]) -> Runs:
    """Heads are left out, because their later tokens depend on where a draft began."""
    text, start, lookup = [*request.prompt, *answer], len(request.prompt), Lookup()
    copies = (lookup.propose(text[:at], at, MAX_LENGTH) for at in range(start, len(text)))
    runs = {NGRAM: [_run([p.token for p in copy], answer[i:]) for i, copy in enumerate(copies)]}
    transcript = Transcript(cache, request.prompt, request.scope)
    chooser = Generation(request, print, transcript, pool, None).chooser
    drafters = [name for name in pool.models if name != pool.target and name not in pool.heads]

    def choose() -> Work[None]:
        transcript.resume()
        transcript.reserve(pool.models.keys() - pool.heads.keys(), len(text))
        if transcript.lag(pool.target) > 1:  # A copy of the target reads its KV.
            yield Call(transcript, pool.target, start - 1)
        transcript.extend(answer[:-1])
        draw = Draw(chooser, transcript.tokens, rows_of(transcript.tokens, len(answer)))
        for name in drafters:
            [chosen] = yield Call(transcript, name, len(text) - 1, len(answer), (draw,))
            tokens = [proposal.token for proposal in chosen]
            runs[name] = [_run(tokens[i:], answer[i:]) for i in range(len(answer))]

    driver.run([job := Job(choose())], pool.models, lambda *_: None)
    transcript.release()
    if job.error:
        raise job.error
    return runs


def _run(proposed: list[int], right: list[int]) -> int:
    return len([*takewhile(bool, map(int.__eq__, proposed, right))])

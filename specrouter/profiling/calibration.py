"""The profile that an engine starts with: stored where it can be trusted, else measured."""

import logging
import time
from collections import defaultdict
from dataclasses import asdict
from itertools import accumulate, islice
from pathlib import Path
from statistics import median

from specrouter.errors import SetupError
from specrouter.files import shipped
from specrouter.memo import Memo
from specrouter.models import machine
from specrouter.models.executor import PAGE_SIZE, HiddenStates, Span
from specrouter.models.pool import Model, Pool
from specrouter.routing.latency import ROWS, Latency
from specrouter.routing.profile import Profile
from specrouter.routing.profile_file import Subject, read_profile

log = logging.getLogger(__name__)

_MOST_CPU_ROWS = 32  # Larger passes take long there, and are learnt from prompts.
_SWEEPS = 3  # The fewest whose median drops one disturbed pass.
_ENOUGH_S = 3.0  # No further sweep starts after this long.


def subject_of(pool: Pool) -> Subject:
    fingerprints = {name: model.placement.fingerprint for name, model in pool.models.items()}
    places = dict.fromkeys(
        f"{p.spec.backend} {p.spec.dtype} on {' and '.join(map(machine.device_name, p.shares))}"
        for p in (model.placement for model in pool.models.values())
    )
    return Subject(fingerprints, pool.spec.rule, ", ".join([pool.machine, *places]))


def starting_profile(
    pool: Pool, stored: Path, given: Path | None = None, memo: Memo | None = None
) -> Profile:
    """`stored` is where the pool's own profile would be. One that is `given` must exist."""
    if given and not Path(given).is_file():
        raise SetupError(f"there is no profile at {given}; `specrouter profile` writes one")
    profile = Profile({})
    for path in (Path(given or stored), shipped("profiles") / f"{pool.spec.name}.json"):
        if not path.is_file():
            continue
        try:
            profile = read_profile(path, subject_of(pool))
            break
        except SetupError as error:
            log.warning("%s. Rebuilding it as requests run; `specrouter profile` saves one.", error)
    if not profile.latencies:
        timed = (memo or Memo()).recall(
            "timings",
            subject_of(pool),
            lambda: {name: asdict(each) for name, each in measure_latencies(pool).items()},
        )
        profile.latencies = {name: Latency(**fields) for name, fields in timed.items()}
    return profile


def measure_latencies(
    pool: Pool, sweeps: int = _SWEEPS, enough_s: float = _ENOUGH_S
) -> dict[str, Latency]:
    """Times each model by rows. It writes to KV page 0, so no transcript may exist yet."""

    def in_turn(model: Model, rows: int, begins_draft: bool = False) -> float:
        with pool.time_sharing.turn():
            return _time_pass(model, rows, begins_draft)

    log.info("Measuring latencies")
    for model in pool.models.values():
        in_turn(model, 1)
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    began = time.perf_counter()
    for _ in range(sweeps):
        # Models take turns, as in a step, so that a small one is not timed from the CPU's cache.
        for rows in ROWS:
            for name, model in pool.models.items():
                if rows <= _MOST_CPU_ROWS or model.executor.device != "cpu":
                    times[name, rows].append(in_turn(model, rows))
        if time.perf_counter() - began > enough_s:
            break
    latencies = {}
    for name, model in pool.models.items():
        measured = [median(times[name, rows]) for rows in ROWS if (name, rows) in times]
        fills_blocks = model.head and model.head.scratch_pages
        latencies[name] = _latency(model, measured, in_turn(model, 1, True) if fills_blocks else 0)
    return latencies


def _time_pass(model: Model, rows: int, begins_draft: bool = False) -> float:
    size = min(PAGE_SIZE, model.context)
    runs = [list(range(min(size, rows - first))) for first in range(0, rows, size)]
    # Tokens that differ, so that the rows of a mixture choose different experts.
    tokens = (model.vocabulary * (row + 1) // (rows + 1) // 4 for row in range(rows))
    spans = [Span(list(islice(tokens, len(run))), run, run, [0], len(run)) for run in runs]
    if model.head and not begins_draft:
        spans = [span._replace(hidden=HiddenStates([0], PAGE_SIZE)) for span in spans]
    began = time.perf_counter()
    float(model.forward(spans)[0, 0])
    return 1000 * (time.perf_counter() - began)


def _latency(model: Model, measured: list[float], first_of_draft_ms: float) -> Latency:
    # Noise only ever adds time, so a pass takes no longer than any larger one did.
    curve = list(accumulate(reversed(measured), min))[::-1]
    timed = ROWS[: len(curve)]
    per_row = (curve[-1] - curve[timed.index(12)]) / (timed[-1] - 12)
    curve += [curve[-1] + per_row * (rows - timed[-1]) for rows in ROWS[len(curve) :]]
    # Until long contexts are observed: KV is read as fast as weights are, and attention's float32
    # products take twice as long as those of the weights.
    placement = model.placement
    products = 2 * sum(mixer.heads * mixer.head_dim for mixer in placement.unbounded)
    return Latency(
        curve,
        per_context=curve[0] * placement.kv_bytes / placement.read_bytes,
        per_score=2 * per_row * products / placement.parameters,
        per_draft=max(0, first_of_draft_ms - curve[0]),
    )

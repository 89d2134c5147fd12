"""Runs the work of many requests together, each model once for all who wait on it."""

import time
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from specrouter.kv.transcript import Branch, Transcript
from specrouter.models.arrays import to_host
from specrouter.models.executor import Array, Span
from specrouter.models.pool import Model


class Call(NamedTuple):
    """Bring `model` up to position `end` of the transcript, and send back the last `wanted` rows."""

    transcript: Transcript
    model: str
    end: int
    wanted: int = 0
    branches: tuple[Branch, ...] = ()  # Each adds one more row, after the wanted ones.
    reach: int = 0  # As in `Span`.

    def spans(self) -> list[Span]:
        own = self.transcript.span(self.model, self.end, self.wanted)
        return [own._replace(reach=self.reach), *map(self.transcript.branch_span, self.branches)]


class Fetch(NamedTuple):
    """Send back these small arrays, made from the last call's rows, as numpy's."""

    groups: list[list[Array]]


T = TypeVar("T")
Work: TypeAlias = Generator[Call | Fetch, Any, T]


@dataclass(eq=False)
class Job:
    work: Work[object]
    call: Call | None = None  # What it waits for or, after an error, what failed.
    fetch: Fetch | None = None
    error: Exception | None = None

    def resume(self, answer: Any = None) -> None:
        self.fetch = None
        try:
            wish = self.work.send(answer)
        except StopIteration:
            self.call = None
        except Exception as error:
            self.error = error
        else:
            self.call, self.fetch = (wish, None) if isinstance(wish, Call) else (self.call, wish)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.work.close()


# Told of each pass: each call with its spans, and milliseconds, the sampling after it included.
Timed = Callable[[list[tuple[Call, list[Span]]], float], None]


def run(jobs: Iterable[Job], models: Mapping[str, Model], timed: Timed) -> None:
    """Runs new jobs to their end. The cheapest model goes first, so the target runs once, last."""
    jobs = list(jobs)
    for job in jobs:
        job.resume()
    while waiting := [(job, job.call) for job in jobs if job.call and not job.error]:
        wanted = {call.model for _, call in waiting}
        name = next(name for name in models if name in wanted)
        serve([(job, call) for job, call in waiting if call.model == name], models[name], timed)


def serve(batch: list[tuple[Job, Call]], model: Model, timed: Timed) -> None:
    """One pass. A failure falls on the jobs that cause it, and on no other."""
    began = time.perf_counter()
    try:
        calls = [(call, call.spans()) for _, call in batch]
        logits = model.forward([span for _, spans in calls for span in spans])
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the failed pass's memory.
        if len(batch) == 1:
            batch[0][0].fail(error)
        else:
            for entry in batch:
                serve([entry], model, timed)
        return
    first = 0
    for job, call in batch:
        rows = logits[first : first + call.wanted + len(call.branches)]
        first += len(rows)
        call.transcript.advance(call.model, call.end)
        job.resume(rows)
    try:
        _fetch([job for job, _ in batch], logits)
    except Exception as error:  # A device reports a pass's failure only when it is waited for.
        for job, call in batch:
            job.call = call
            job.fail(error)
    timed(calls, 1000 * (time.perf_counter() - began))


def _fetch(jobs: list[Job], logits: Array) -> None:
    """One transfer serves the whole batch, and is the only time that a pass is waited for."""
    if not any(job.fetch for job in jobs):
        to_host([logits[:1, :1].sum()])  # So that the pass's time is its own.
    while asking := [(job, job.fetch.groups) for job in jobs if job.fetch]:
        arrays = iter(to_host([a for _, groups in asking for group in groups for a in group]))
        for job, groups in asking:
            job.resume([[next(arrays) for _ in group] for group in groups])

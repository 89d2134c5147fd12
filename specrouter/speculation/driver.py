"""Runs the work of many requests together, each model once for all who wait on it."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from specrouter.kv.sequence import Branch, Sequence
from specrouter.models.executor import Array, Span
from specrouter.models.pool import Model


class Call(NamedTuple):
    """Bring `model` up to position `end` of the sequence, and send back the last `wanted` rows."""

    sequence: Sequence
    model: str
    end: int
    wanted: int = 0
    branches: tuple[Branch, ...] = ()  # Each adds one more row, after the wanted ones.

    def spans(self) -> list[Span]:
        own = self.sequence.span(self.model, self.end, self.wanted)
        return [own, *map(self.sequence.branch_span, self.branches)]


@dataclass(eq=False)
class Job:
    work: Generator[Call, Array, object]
    call: Call | None = None  # What it waits for or, after an error, what failed.
    error: Exception | None = None

    def resume(self, rows: Array = None) -> None:
        try:
            self.call = self.work.send(rows)
        except StopIteration:
            self.call = None
        except Exception as error:
            self.error = error

    def fail(self, error: Exception) -> None:
        self.error = error
        self.work.close()


# Told of each pass: the model, its spans, and milliseconds, the sampling that followed included.
Timed = Callable[[str, list[Span], float], None]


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
        spans = [span for _, call in batch for span in call.spans()]
        logits = model.forward(spans)
    except Exception as error:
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
        if call.wanted and not math.isfinite(float(rows.max())):
            job.fail(FloatingPointError(f"{call.model} gave logits that are not finite"))
        else:
            call.sequence.advance(call.model, call.end)
            job.resume(rows)
    timed(batch[0][1].model, spans, 1000 * (time.perf_counter() - began))

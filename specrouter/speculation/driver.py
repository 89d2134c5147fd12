"""Runs the work of many requests together, each model once for all who wait on it."""

import time
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from specrouter.kv.transcript import Transcript
from specrouter.models.executor import Span
from specrouter.models.pool import Model
from specrouter.node import Node
from specrouter.sampling.dispatch import draw_pass
from specrouter.sampling.draws import Draw, Scoring
from specrouter.sampling.hints import Hint, with_hints


class Call(NamedTuple):
    """Bring `model` up to position `end` of the transcript.

    The answer is a list with the result of each of `draws`, all made from the last `wanted` rows.
    """

    transcript: Transcript
    model: str
    end: int
    wanted: int = 0
    draws: tuple[Draw | Scoring, ...] = ()
    branches: tuple[Node, ...] = ()  # Each adds one more row, after the wanted ones.
    reach: int = 0  # As in `Span`.
    narrow: bool = False  # Whether rare tokens that the text lacks may be left out.
    hints: tuple[Hint, ...] = ()  # Their rows count from the first wanted one.

    def next_pass(self) -> "Call":
        """Itself or, if the model cannot take all of its rows at once, the first of them."""
        state = self.transcript.state(self.model)
        farthest = state.farthest()
        end = min(farthest, self.end - self.wanted)
        if self.end <= farthest or end <= state.computed:
            return self
        return Call(self.transcript, self.model, end, reach=self.reach)

    def spans(self) -> list[Span]:
        spans = self.transcript.state(self.model).spans(self.end, self.wanted, self.branches)
        text = (spans[0].text or self.transcript.text.latest) if self.narrow else ()
        return [span._replace(reach=self.reach, text=text) for span in spans]


T = TypeVar("T")
Work: TypeAlias = Generator[Call, Any, T]


def compute(calls: Iterable[Call]) -> Work[None]:
    """Work that draws nothing."""
    for call in calls:
        _ = yield call


@dataclass(eq=False)
class Job:
    work: Work[object]
    call: Call | None = None  # What it waits for or, after an error, what failed.
    error: Exception | None = None

    def resume(self, answer: Any = None) -> None:
        try:
            self.call = self.work.send(answer)
        except StopIteration:
            self.call = None
        except Exception as error:
            self.error = error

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
        batch = [(job, call.next_pass()) for job, call in batch]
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
    wishes, hints, first = [], [], 0
    for _, call in batch:
        rows = range(first, first + call.wanted + len(call.branches))
        first += len(rows)
        wishes += [(draw, rows) for draw in call.draws]
        hints += [hint._replace(row=rows[hint.row]) for hint in call.hints]
    try:
        answers = iter(draw_pass(wishes, with_hints(logits, hints), model))
    except Exception as error:  # A device reports a pass's failure only when it is waited for.
        for job, _ in batch:
            job.fail(error)
        return
    for job, call in batch:
        call.transcript.advance(call.model, call.end)
        drawn = [next(answers) for _ in call.draws]
        if failed := [answer for answer in drawn if isinstance(answer, Exception)]:
            job.fail(failed[0])
        elif call is job.call:
            job.resume(drawn)
    timed(calls, 1000 * (time.perf_counter() - began))

"""Keeps the engine's batch full of jobs, and gives each one's line as it ends."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from specrouter.batch import lines
from specrouter.batch.jobs import Job
from specrouter.batch.lines import Line
from specrouter.batch.preparing import Settings, prepare
from specrouter.engine.request import Output, Request
from specrouter.errors import EngineError, SpecRouterError, first_line
from specrouter.library import SpecRouter
from specrouter.server.answering import Reply
from specrouter.server.apis.openai.schemas import MAX_CHOICES

log = logging.getLogger(__name__)


def queue_size(max_running: int) -> int:
    """The engine's `max_queue`: a batch waits behind the one that runs, and then one more job."""
    return max_running + MAX_CHOICES


@dataclass(eq=False)
class _Running:
    job: Job
    requests: list[Request]
    reply: Reply
    unfinished: int
    # Each with its request's index. Only the engine's thread touches them until the job ends.
    events: list[tuple[int, Output | SpecRouterError]] = field(default_factory=list)


def answer_jobs(
    router: SpecRouter, jobs: Iterable[Job], settings: Settings
) -> Iterator[tuple[Job, Line]]:
    """In the order in which they end. It raises only if the engine stops."""
    ended: SimpleQueue[_Running] = SimpleQueue()
    in_engine = 0  # Requests.

    def listen(running: _Running, index: int, event: Output | SpecRouterError) -> None:
        running.events.append((index, event))
        if isinstance(event, SpecRouterError) or event.finish_reason:
            running.unfinished -= 1
            if not running.unfinished:
                ended.put(running)

    def next_ended() -> tuple[Job, Line]:
        nonlocal in_engine
        running = ended.get()
        in_engine -= len(running.requests)
        return running.job, _line_of(running, router)

    for job in jobs:
        while in_engine >= 2 * router.options.max_running or not ended.empty():
            yield next_ended()
        if job.problem:
            yield job, lines.unreadable(job)
            continue
        try:
            requests, reply = prepare(job, settings, router)
        except Exception as error:
            yield job, _failure(job, error, router)
            continue
        running = _Running(job, requests, reply, len(requests))
        router.engine.submit({r: partial(listen, running, i) for i, r in enumerate(requests)})
        in_engine += len(requests)
    while in_engine:
        yield next_ended()


def _line_of(running: _Running, router: SpecRouter) -> Line:
    try:
        for index, event in running.events:
            if isinstance(event, SpecRouterError):
                raise event
            running.reply.add(index, event)
        return lines.answered(running.job, running.reply.whole())
    except Exception as error:
        return _failure(running.job, error, router)


def _failure(job: Job, error: Exception, router: SpecRouter) -> Line:
    if not isinstance(error, SpecRouterError):
        log.error("The job of %s failed", job.place, exc_info=error)
        error = EngineError(f"internal error: {first_line(error)}")
    if isinstance(error, EngineError):
        # This raises if the engine has stopped. The job is then not at fault, and gets no line.
        router.engine.call(lambda _: None).result()
    return lines.failed(job, error)

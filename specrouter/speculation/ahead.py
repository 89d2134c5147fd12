"""Runs all the steps of a chain's lowest level with one wait for the GPU.

Each token goes from one pass to the next on the device, and all are fetched at the end. Until then
a transcript holds zeros in their place.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from specrouter.models.executor import Array, Span
from specrouter.models.pool import Model
from specrouter.sampling.dispatch import has_kernels, needs_no_host
from specrouter.sampling.draws import Draw, rows_of

if TYPE_CHECKING:
    from specrouter.speculation.driver import Call, Job


def is_possible(calls: Sequence["Call"], model: Model) -> bool:
    """If any call needs the host between its steps, the waits are paid for anyway."""
    return (
        has_kernels(model)
        and not model.bridge  # Only the host can spell a token in another tokenizer's.
        and not model.head
        and max(call.steps for call in calls) > 1
        and all(call.steps and needs_no_host(call.draws[0]) for call in calls)
    )


def go_on(
    batch: Sequence[tuple["Job", "Call"]], logits: Array, model: Model
) -> list[list[tuple["Call", list[Span]]]]:
    """From the first pass's logits. Resumes or fails each job, and returns the later passes."""
    from specrouter.sampling.fused.drawing import Drawing, fetch

    # The longest first, so that those that go on are always the first lines of a drawing.
    order = sorted(range(len(batch)), key=lambda row: -batch[row][1].steps)
    calls, rows = [batch[row][1] for row in order], order
    passes, drawings = [], []
    try:
        while calls:
            wishes = [(c.draws[0], range(row, row + 1)) for c, row in zip(calls, rows, strict=True)]
            drawings.append(Drawing(wishes, logits))
            for call in calls:
                call.transcript.advance(call.model, call.end)
            if calls := [_following(call) for call in calls if call.steps > 1]:
                passes.append([(call, call.spans()) for call in calls])
                spans, rows = [own for _, [own] in passes[-1]], list(range(len(calls)))
                logits = model.forward(spans, drawings[-1].tokens[: len(calls)])
        answers = fetch(drawings)
    except Exception as error:
        for job, _ in batch:
            job.fail(error)
        return passes
    for line, (job, call) in enumerate(batch[row] for row in order):
        own = [step[line] for step in answers[: call.steps]]
        if failed := [answer for answer in own if isinstance(answer, Exception)]:
            job.fail(failed[0])
        else:
            call.transcript.tokens[call.end :] = [proposal.token for [proposal] in own[:-1]]
            job.resume([[proposal for [proposal] in own]])
    return passes


def _following(call: "Call") -> "Call":
    tokens, [draw] = call.transcript.tokens, call.draws
    assert isinstance(draw, Draw)
    tokens.append(0)
    draws = (draw._replace(rows=rows_of(tokens, 1)),)
    return call._replace(end=call.end + 1, draws=draws, steps=call.steps - 1)

"""Chooses how a pass is sampled: by kernels on a GPU, and otherwise a wish at a time."""

from collections.abc import Sequence
from typing import Any

from specrouter.models.executor import Array
from specrouter.models.pool import Model, Pool
from specrouter.sampling.draws import Draw, Scoring, draw_all
from specrouter.sampling.fused.trial import kernels_work
from specrouter.sampling.rules import SharedNoise


def has_kernels(model: Model) -> bool:
    device = model.executor.device.partition(",")[0]  # A spread model's logits are on its first.
    on_gpu = model.executor.backend == "triton" or device.startswith("cuda")
    return on_gpu and kernels_work(device, model.vocabulary)


def suits_kernels(wish: Draw | Scoring) -> bool:
    """This never depends on the batch, so a request is always sampled the same way."""
    return isinstance(wish, Scoring) or type(wish.chooser.rule) is SharedNoise


def check_sampling(pool: Pool) -> None:
    """Before the first request. On a GPU, torch's own sums depend on the number of rows."""
    for model in pool.models.values():
        if not has_kernels(model) and model.executor.backend == "triton":
            model.executor.promise = "up to rounding"


def draw_pass(
    wishes: Sequence[tuple[Draw | Scoring, range]], logits: Array, model: Model
) -> list[Any]:
    """Each wish comes with its rows of the pass's `logits`, and gets its answer or its error."""
    kernels = has_kernels(model)
    suited = [kernels and suits_kernels(wish) for wish, _ in wishes]
    pairs = list(zip(wishes, suited, strict=True))
    others = [
        (wish, logits[rows.start : rows.stop]) for (wish, rows), is_suited in pairs if not is_suited
    ]
    if not any(suited):
        return draw_all(others, logits)
    from specrouter.sampling.fused.drawing import Drawing

    drawing = Drawing([wish for wish, is_suited in pairs if is_suited], logits)
    rest, fused = iter(draw_all(others, logits) if others else ()), iter(drawing.fetch())
    return [next(fused if each else rest) for each in suited]

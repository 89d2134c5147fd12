"""A loaded pool: models that share a vocabulary, cheapest first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from specrouter.errors import SetupError
from specrouter.models import machine
from specrouter.models.arrays import namespace
from specrouter.models.checkpoint import Checkpoint
from specrouter.models.executor import PAGE_SIZE, Array, Executor, Span
from specrouter.models.layout import Layout
from specrouter.models.loader import Distrusted, Loader
from specrouter.models.placement import Placement
from specrouter.models.pool_file import PoolSpec
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NEVER = -1e4  # The logit of a token that a drafter does not have.


@dataclass
class Model:
    placement: Placement
    executor: Executor
    vocabulary: int  # The target's. A drafter's own may be padded to another size.

    @property
    def context(self) -> int:
        return self.placement.checkpoint.context

    def forward(self, spans: Sequence[Span]) -> Array:
        own = self.placement.checkpoint.vocabulary
        if own >= self.vocabulary:
            return self.executor.forward(spans)[:, : self.vocabulary]
        known = [s._replace(tokens=[min(token, own - 1) for token in s.tokens]) for s in spans]
        logits = self.executor.forward(known)
        xp, shape = namespace(logits), (len(logits), self.vocabulary)
        widened = xp.full(shape, _NEVER, dtype=logits.dtype, device=logits.device)
        widened[:, :own] = logits
        return widened


class Pool:
    def __init__(
        self,
        spec: PoolSpec,
        *,
        backend: str = "auto",
        threads: int | None = None,
        instruction_set: str | None = None,
        max_model_len: int | None = None,
        kv_memory: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.spec = spec
        self.target = spec.target.name
        threads = threads or machine.cores()
        loader = Loader(threads, instruction_set)
        self.machine = f"{machine.processor()}, {loader.instruction_set}, {threads} threads"

        sources = dict.fromkeys(model.model for model in (spec.target, *spec.drafters))
        checkpoints = {source: Checkpoint(source) for source in sources}
        self.checkpoint = target = checkpoints[spec.target.model]
        self.tokenizer = Tokenizer(
            target.tokenizer, target.vocabulary, target.end_tokens, chat_template
        )
        for checkpoint in checkpoints.values():
            _check_vocabulary(checkpoint, target)
        if max_model_len and max_model_len > target.context:
            raise SetupError(
                f"--max-model-len is {max_model_len}, but {self.target} holds "
                f"{target.context} tokens{target.context_cause}; lower it"
            )
        context = max_model_len or target.context

        free, distrusted = {"cpu": machine.free_memory(), **machine.accelerators()}, set[str]()
        while True:
            layout = Layout(spec, checkpoints, free, backend, distrusted)
            self.pages = layout.count_pages(context, kv_memory, fixed=bool(max_model_len))
            try:
                executors = loader.load(layout.placements, self.pages)
                break
            except Distrusted as error:
                log.warning("%s failed its check on the native back end", error)
                distrusted.add(str(error))
        self.models = {
            p.spec.name: Model(p, executors[p.spec.name], target.vocabulary)
            for p in layout.placements
            if p.spec.name in executors
        }
        self.context = min(context, self.pages * PAGE_SIZE)
        level = logging.WARNING if self.context < context else logging.INFO
        held = self.pages * PAGE_SIZE
        cause = target.context_cause * (self.context == target.context)
        log.log(
            level, "KV memory holds %d tokens, and the context is %d%s", held, self.context, cause
        )

    @property
    def kv_owners(self) -> dict[str, str]:
        """For each model, the model whose KV pages it uses."""
        return {
            name: self.target if model.placement.spec.from_target else name
            for name, model in self.models.items()
        }

    @property
    def promise(self) -> str:
        """The sense in which speculation leaves the output unchanged."""
        if self.spec.rule == "classical":
            return "in distribution"
        return (
            "bitwise" if self.models[self.target].executor.backend == "native" else "up to rounding"
        )


def _check_vocabulary(drafter: Checkpoint, target: Checkpoint) -> None:
    if drafter is target:
        return
    ours, theirs = (
        {token: text for text, token in checkpoint.tokenizer.get_vocab().items()}
        for checkpoint in (drafter, target)
    )
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise SetupError(
                f"{drafter.source} and {target.source} have different vocabularies: token {token} "
                f"is {ours[token]!r} in one and {theirs[token]!r} in the other; choose a drafter "
                "of the target's family"
            )

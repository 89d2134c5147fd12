"""Makes a loaded pool of its description."""

import logging

from specrouter.backends.layout import Layout
from specrouter.backends.loader import Distrusted, Loader
from specrouter.errors import SetupError
from specrouter.models import machine
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.pool import Model, Pool
from specrouter.models.pool_file import PoolSpec
from specrouter.models.sources.known import open_source
from specrouter.models.sources.source import Source
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def open_pool(
    spec: PoolSpec,
    *,
    backend: str = "auto",
    threads: int | None = None,
    instruction_set: str | None = None,
    max_model_len: int | None = None,
    kv_memory: int | None = None,
    chat_template: str | None = None,
) -> Pool:
    threads = threads or machine.cores()
    loader = Loader(threads, instruction_set)
    names = dict.fromkeys(model.model for model in (spec.target, *spec.drafters))
    sources = {name: open_source(name) for name in names}
    target = sources[spec.target.model]
    shape = target.architecture
    tokenizer = Tokenizer(target.tokenizer, shape.vocabulary, target.end_tokens, chat_template)
    for source in sources.values():
        _check_vocabulary(source, target)
    if max_model_len and max_model_len > shape.context:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but {spec.target.name} holds "
            f"{shape.context} tokens{shape.context_cause}; lower it"
        )
    wanted = max_model_len or shape.context

    free, distrusted = {"cpu": machine.free_memory(), **machine.accelerators()}, set[str]()
    while True:
        layout = Layout(spec, sources, free, backend, distrusted)
        pages = layout.count_pages(wanted, kv_memory, fixed=bool(max_model_len))
        try:
            executors = loader.load(layout.placements, pages)
            break
        except Distrusted as error:
            log.warning("%s failed its check on the native back end", error)
            distrusted.add(str(error))
    models = {
        p.spec.name: Model(p, executors[p.spec.name], shape.vocabulary)
        for p in layout.placements
        if p.spec.name in executors
    }

    held = pages * PAGE_SIZE
    context = min(wanted, held)
    level = logging.WARNING if context < wanted else logging.INFO
    cause = shape.context_cause * (context == shape.context)
    log.log(level, "KV memory holds %d tokens, and the context is %d%s", held, context, cause)
    where = f"{machine.processor()}, {loader.instruction_set}, {threads} threads"
    return Pool(spec, models, tokenizer, pages, context, where)


def _check_vocabulary(drafter: Source, target: Source) -> None:
    if drafter is target:
        return
    ours, theirs = (
        {token: text for text, token in source.tokenizer.get_vocab().items()}
        for source in (drafter, target)
    )
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise SetupError(
                f"{drafter.name} and {target.name} have different vocabularies: token {token} "
                f"is {ours[token]!r} in one and {theirs[token]!r} in the other; choose a drafter "
                "of the target's family"
            )

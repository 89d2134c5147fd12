"""Makes a loaded pool of its description."""

import gc
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from specrouter.backends.cards import cards_of
from specrouter.backends.kv_plan import KvPlan
from specrouter.backends.layout import Layout, check_downloads
from specrouter.backends.loader import Distrusted, Loader
from specrouter.errors import SetupError, first_line
from specrouter.memo import Memo
from specrouter.models import machine
from specrouter.models.bridge import Bridge
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.heads.head import Head
from specrouter.models.heads.known import is_head, open_head, with_own_head
from specrouter.models.known_drafters import with_known_drafter
from specrouter.models.pool import Model, Pool
from specrouter.models.pool_file import PoolSpec
from specrouter.models.sources.known import download_of, open_source
from specrouter.models.sources.source import Source
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 8192  # Beyond this, most users would sooner have the speed.


def open_pool(
    spec: PoolSpec,
    *,
    backend: str = "auto",
    threads: int | None = None,
    instruction_set: str | None = None,
    max_model_len: int | None = None,
    kv_memory: int | None = None,
    chat_template: str | None = None,
    memo: Memo | None = None,
    hub_kernels: bool = True,
) -> Pool:
    threads, memo = threads or machine.cores(), memo or Memo()
    loader = Loader(threads, instruction_set, memo)
    names = dict.fromkeys(model.model for model in (spec.target, *spec.drafters))
    check_downloads(spec, {name: download_of(name) for name in names}, _free_memory())
    spec, sources = _with_sources(spec, memo, max_model_len)
    target = sources[spec.target.model]
    shape = target.architecture
    tokenizer = Tokenizer(target.tokenizer, shape.vocabulary, target.end_tokens, chat_template)
    bridges = {
        name: _bridge(source, target, tokenizer)
        for name, source in sources.items()
        if not _shares_vocabulary(source, target)
    }
    if max_model_len and max_model_len > shape.context:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but {spec.target.name} holds "
            f"{shape.context} tokens{shape.context_cause}; lower it"
        )
    wanted = max_model_len or shape.context

    free, distrusted = _free_memory(), dict[tuple[str, str], str]()
    cards = cards_of(free)

    def lay_out(pool: PoolSpec) -> tuple[Layout, KvPlan]:
        layout = Layout(pool, sources, free, backend, distrusted, hub_kernels, cards)
        return layout, layout.plan_kv(wanted, kv_memory, fixed=bool(max_model_len))

    while True:
        layout, kv = _with_what_fits(spec, lay_out, wanted)
        try:
            executors = loader.load(layout.placements, kv)
            break
        except Distrusted as error:
            failed = error.model, error.backend
            log.warning("%s failed its check on the %s back end: %s", *failed, error)
            distrusted[failed] = str(error)
        gc.collect()  # What was loaded so far may fill a GPU.
    models = {
        p.spec.name: Model(p, executors[p.spec.name], shape.vocabulary, bridges.get(p.spec.model))
        for p in layout.placements
        if p.spec.name in executors
    }

    held = kv.pages * PAGE_SIZE
    context = min(wanted, held)
    level = logging.WARNING if context < wanted else logging.INFO
    cause = shape.context_cause * (context == shape.context)
    log.log(level, "KV memory holds %d tokens, and the context is %d%s", held, context, cause)
    bounds = {name: bound for name, bound in kv.bounds.items() if name in models}
    if bound := bounds.get(spec.target.name):
        kept = f"windows of {bound.window} tokens" if bound.window else "recurrent states"
        log.info("It also holds the %s of %d requests", kept, bound.seats)
    where = f"{machine.processor()}, {loader.instruction_set}, {threads} threads"
    return Pool(spec, models, tokenizer, kv.pages, context, where, bounds)


def _with_sources(
    spec: PoolSpec, memo: Memo, context: int | None
) -> tuple[PoolSpec, dict[str, Source]]:
    """The pool, with any drafters that come with its target, and each model's source."""
    if is_head(own := spec.target.model):
        raise SetupError(
            f"{own} is a head; give it as --draft, with the model that it was made for"
        )
    sources = {own: (target := open_source(own, memo, context))}
    for name in (drafter.model for drafter in spec.drafters if drafter.model not in sources):
        sources[name] = (
            open_head(name, target) if is_head(name) else open_source(name, memo, context)
        )
    spec, known = with_known_drafter(spec, target, memo)
    spec, within = with_own_head(spec, target)
    return spec, sources | known | within


def _free_memory() -> dict[str, int]:
    return {"cpu": machine.free_memory(), **machine.accelerators()}


def _with_what_fits(
    spec: PoolSpec, lay_out: Callable[[PoolSpec], tuple[Layout, KvPlan]], context: int
) -> tuple[Layout, KvPlan]:
    """A drafter that nobody asked for may neither stop a start nor cost it a useful context.

    The last of them is the first to go.
    """
    asked = replace(spec, drafters=tuple(each for each in spec.drafters if not each.automatic))
    if asked == spec:
        return lay_out(spec)
    with suppress(SetupError):
        whole, kv = lay_out(spec)
        useful = kv.pages * PAGE_SIZE >= min(context, _USEFUL_CONTEXT)
        if useful or kv.pages >= lay_out(asked)[1].pages:
            return whole, kv
    last = next(each for each in reversed(spec.drafters) if each.automatic)
    rest = replace(spec, drafters=tuple(each for each in spec.drafters if each is not last))
    fewer = _with_what_fits(rest, lay_out, context)
    log.warning("Leaving out %s: there is not enough memory", last.name)
    return fewer


def _bridge(drafter: Source, target: Source, tokenizer: Tokenizer) -> Bridge:
    log.info("%s has another tokenizer, so its drafts are translated", drafter.name)
    try:
        return Bridge(drafter, target, tokenizer)
    except ValueError as error:
        raise SetupError(
            f"the tokens of {drafter.name} cannot be matched with those of {target.name}: "
            f"{first_line(error)}; choose a drafter of the target's family"
        ) from error


def _shares_vocabulary(drafter: Source, target: Source) -> bool:
    if drafter is target or isinstance(drafter, Head):
        return True
    ours, theirs = (
        {token: text for text, token in source.tokenizer.get_vocab().items()}
        for source in (drafter, target)
    )
    markers = drafter.tokenizer.added_tokens_decoder.keys() & target.tokenizer.added_tokens_decoder
    renamed = []
    for token in sorted(ours.keys() & theirs.keys()):
        unused = f"[PAD{token}]" in (ours[token], theirs[token])  # GGUF names its spare ids.
        if ours[token] == theirs[token] or unused:
            continue
        renamed.append(token)
        if token not in markers:
            return False
    if renamed:
        log.warning(
            "%s names %d of the special tokens otherwise, first %r for %r. That may cost speed, "
            "and changes no answer",
            *(drafter.name, len(renamed), ours[renamed[0]], theirs[renamed[0]]),
        )
    return True

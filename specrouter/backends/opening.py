"""Makes a loaded pool of its description."""

import gc
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from specrouter.backends.cards import cards_of, may_use_gpu
from specrouter.backends.drafter_notes import log_drafters
from specrouter.backends.kv_plan import KvPlan
from specrouter.backends.layout import Layout, check_downloads
from specrouter.backends.loader import FailedCheck, Loader
from specrouter.backends.native.support import packed_bits
from specrouter.backends.sharing import MakeRoom, Shared
from specrouter.errors import SetupError, first_line
from specrouter.memo import Memo
from specrouter.models import machine
from specrouter.models.bridge import Bridge
from specrouter.models.executor import PAGE_SIZE
from specrouter.models.heads.head import Head
from specrouter.models.heads.known import (
    is_head,
    open_gguf_head,
    open_head,
    with_head_beside,
    with_own_head,
)
from specrouter.models.known_drafters import with_known_drafter
from specrouter.models.placement import Placement
from specrouter.models.pool import Model, Pool
from specrouter.models.pool_file import PoolSpec
from specrouter.models.sources.known import download_of, open_source
from specrouter.models.sources.source import IsHead, Source
from specrouter.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_USEFUL_CONTEXT = 8192  # Beyond this, most users would sooner have the speed.
_SPARE_BYTES = 512 << 20  # For activations, the tokenizer and the like.


def open_pool(
    spec: PoolSpec,
    *,
    backend: str = "auto",
    threads: int | None = None,
    instruction_set: str | None = None,
    max_model_len: int | None = None,
    kv_memory: int | None = None,
    kv_dtype: str = "auto",
    chat_template: str | None = None,
    memo: Memo | None = None,
    hub_kernels: bool = False,
    shared: Shared | None = None,
    make_room: MakeRoom | None = None,
) -> Pool:
    """`make_room` is for one pool among several, for which `max_model_len` is only a ceiling."""
    threads, memo, shared = threads or machine.cores(), memo or Memo(), shared or Shared()
    loader = Loader(threads, instruction_set, memo, shared)
    names = dict.fromkeys(model.model for model in (spec.target, *spec.drafters))
    check_downloads(spec, {name: download_of(name) for name in names}, _free_memory(spec, backend))
    open_model = partial(open_source, memo=memo, context=max_model_len, hub_kernels=hub_kernels)
    spec, sources = _with_sources(spec, memo, open_model)
    target = sources[spec.target.model]
    shape = target.architecture
    tokenizer = Tokenizer(target.tokenizer, shape.vocabulary, target.end_tokens, chat_template)
    bridges = {
        name: _bridge(source, target, tokenizer)
        for name, source in sources.items()
        if not _shares_vocabulary(source, target)
    }
    if max_model_len and max_model_len > shape.context and not make_room:
        raise SetupError(
            f"--max-model-len is {max_model_len}, but {spec.target.name} holds "
            f"{shape.context} tokens{shape.context_cause}; lower it"
        )
    wanted = min(max_model_len or shape.context, shape.context)
    if make_room:
        tokens = wanted if max_model_len else min(wanted, _USEFUL_CONTEXT)
        least, wished = _estimate(spec, sources, tokens, kv_memory)
        shared.clear_space(least, wished, partial(_free_memory, spec, backend), make_room)

    free = shared.unreserved(_free_memory(spec, backend))
    failed_checks: dict[tuple[str, str], str] = {}
    cards = cards_of(free)

    def lay_out(pool: PoolSpec) -> tuple[Layout, KvPlan]:
        layout = Layout(pool, sources, free, backend, failed_checks, hub_kernels, cards, kv_dtype)
        return layout, layout.plan_kv(wanted, kv_memory, fixed=bool(max_model_len))

    while True:
        layout, kv = _with_what_fits(spec, lay_out, wanted)
        try:
            executors = loader.load(layout.placements, kv)
            break
        except FailedCheck as error:
            failed = error.model, error.backend
            log.warning("%s failed its check on the %s back end: %s", *failed, error)
            failed_checks[failed] = str(error)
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
    local_limits = {name: limits for name, limits in kv.local_limits.items() if name in models}
    if limits := local_limits.get(spec.target.name):
        kept = f"windows of {limits.window} tokens" if limits.window else "recurrent states"
        log.info("It also holds the %s of %d requests", kept, limits.max_requests)
    where = f"{machine.processor()}, {loader.instruction_set}, {threads} threads"
    if kv_dtype != "auto":  # Latencies that were measured with another type do not hold.
        where += f", {kv_dtype} KV"
    if compact := models[spec.target.name].placement.compact:
        share = sum(math.prod(target.tensors[name].shape) for name in compact) / target.parameters
        where += f", {share:.0%} compact"
        log.warning(
            "Memory is short, so %.0f%% of the weights of %s stay in the file's own blocks. "
            "Answers are the same, but slower; free some memory, or use a smaller file",
            *(100 * share, spec.target.name),
        )
    pool = Pool(
        spec, models, tokenizer, kv.pages, context, where, local_limits, shared.time_sharing
    )
    log_drafters(pool)
    shared.reserve(executors[spec.target.name], _reserved(pool, kv))
    return pool


def _estimate(
    spec: PoolSpec, sources: Mapping[str, Source], tokens: int, kv_memory: int | None
) -> tuple[float, float]:
    """The bytes without which a pool cannot load, and those with which it gives up nothing."""
    weights, kv = [], 0
    for model in (spec.target, *spec.drafters):
        quantization = model.quantization.replace("auto", "none")
        plain = replace(model, backend="native", quantization=quantization)
        placement = Placement(plain, sources[model.model], packed_bits=packed_bits())
        weights.append(placement.held_bytes)
        kv += 0 if model.from_target else tokens * placement.kv_bytes
    least = min(weights[0], sources[spec.target.model].stored_bytes)
    # Unless it is told more, the KV takes only half of the memory that the weights leave.
    return least, sum(weights) + (kv_memory or 2 * kv) + _SPARE_BYTES


def _reserved(pool: Pool, kv: KvPlan) -> Mapping[str, int]:
    sizes = Counter[str]()
    for name, model in pool.models.items():
        placement = model.placement
        own_kv = 0 if placement.spec.from_target else placement.memory_bytes(kv.capacity(name))
        for device, share in placement.shares.items():
            sizes[device] += int(share * (placement.held_bytes + own_kv))
    return sizes


def _with_sources(
    spec: PoolSpec, memo: Memo, open_model: Callable[[str], Source]
) -> tuple[PoolSpec, dict[str, Source]]:
    """The pool, with any drafters that come with its target, and each model's source."""
    if is_head(target_model := spec.target.model):
        raise IsHead(target_model)
    sources = {target_model: (target := open_model(target_model))}
    for name in (drafter.model for drafter in spec.drafters if drafter.model not in sources):
        try:
            sources[name] = open_head(name, target) if is_head(name) else open_model(name)
        except IsHead:
            sources[name] = open_gguf_head(name, target)
    spec, known = with_known_drafter(spec, target, memo, packed_bits())
    spec, within = with_own_head(spec, target)
    spec, beside = with_head_beside(spec, target)
    return spec, sources | known | within | beside


def _free_memory(spec: PoolSpec, backend: str) -> dict[str, int]:
    gpus = machine.accelerators() if may_use_gpu(spec, backend) else {}
    return {"cpu": machine.free_memory(), **gpus}


def _with_what_fits(
    spec: PoolSpec, lay_out: Callable[[PoolSpec], tuple[Layout, KvPlan]], context: int
) -> tuple[Layout, KvPlan]:
    """A drafter that nobody asked for may not stop a start, cost it a useful context, or slow the
    target by making its weights compact. The last of them is the first to go.
    """
    asked = replace(spec, drafters=tuple(each for each in spec.drafters if not each.automatic))
    if asked == spec:
        return lay_out(spec)
    with suppress(SetupError):
        whole, kv = lay_out(spec)
        useful = kv.pages * PAGE_SIZE >= min(context, _USEFUL_CONTEXT)
        if useful and not whole.placements[-1].compact:
            return whole, kv
        alone, own_kv = lay_out(asked)
        is_as_fast = len(whole.placements[-1].compact) <= len(alone.placements[-1].compact)
        if is_as_fast and (useful or kv.pages >= own_kv.pages):
            return whole, kv
    last = next(each for each in reversed(spec.drafters) if each.automatic)
    rest = replace(spec, drafters=tuple(each for each in spec.drafters if each is not last))
    fewer = _with_what_fits(rest, lay_out, context)
    log.warning("Leaving out %s: there is not enough memory", last.name)
    return fewer


def _bridge(drafter: Source, target: Source, tokenizer: Tokenizer) -> Bridge:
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

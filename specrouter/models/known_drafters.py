"""The small model that drafts for each family, and where this machine may have it already."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from specrouter.errors import SetupError
from specrouter.memo import Memo
from specrouter.models.placement import QUANTISED_BYTES, Placement
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources.known import open_source
from specrouter.models.sources.source import Source

log = logging.getLogger(__name__)


class Known(NamedTuple):
    repository: str
    parameters: float
    families: tuple[str, ...]  # Of its targets, as transformers names them,
    vocabularies: tuple[int, ...]  # and their sizes, which tell the generations of a family apart.


KNOWN = (
    Known("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, ("llama",), (49152,)),
    Known("HuggingFaceTB/SmolLM2-135M-Instruct", 135e6, ("smollm3",), (128256,)),
    Known("meta-llama/Llama-3.2-1B-Instruct", 1236e6, ("llama",), (128256,)),
    Known("Qwen/Qwen2.5-0.5B-Instruct", 494e6, ("qwen2",), (151936, 152064)),
    Known("Qwen/Qwen3-0.6B", 596e6, ("qwen3", "qwen3_moe"), (151936,)),
    Known("Qwen/Qwen3.5-0.8B", 800e6, ("qwen3_5_text", "qwen3_5_moe_text"), (248320,)),
    Known("google/gemma-3-270m-it", 268e6, ("gemma3_text",), (262144, 262208)),
    Known("ibm-granite/granite-4.0-350m", 352e6, ("granite", "granitemoehybrid"), (100352,)),
)

# Of the weights that the target's pass reads. A drafter agrees on about three tokens in four, so
# one that costs more than this gains little.
_PAYS = 0.25
_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "bf16", "f16", "q4_0")  # The best for drafts first.


def with_known_drafter(
    pool: PoolSpec, target: Source, memo: Memo, packed_bits: Mapping[str, float]
) -> tuple[PoolSpec, dict[str, Source]]:
    """For a model that was named alone: its pool, and any source added. Nothing is downloaded."""
    known = _known_for(pool.target, target, packed_bits) if pool.open_to_drafters else None
    if not known:
        return pool, {}
    name = Path(known.repository).name
    for path in _copies(known.repository, pool.target.model):
        try:
            source = open_source(str(path), memo)
            source.tokenizer  # noqa: B018 (a download may have stopped before it)
        except SetupError as error:
            log.warning("Leaving out a drafter that cannot be read: %s", error)
            continue
        name += "-draft" * (name == pool.target.name)
        drafter = ModelSpec(name, str(path), "auto", automatic=True)
        return replace(pool, drafters=(drafter, *pool.drafters)), {drafter.model: source}
    log.info(
        "A small drafter should make this faster: add --draft %s, a download of %.1f GB",
        *(known.repository, 2 * known.parameters / 1e9),
    )
    return pool, {}


def _known_for(spec: ModelSpec, target: Source, packed_bits: Mapping[str, float]) -> Known | None:
    shape = target.architecture
    most = (
        _PAYS
        * Placement(replace(spec, backend="native"), target, packed_bits=packed_bits).read_bytes
    )
    for known in KNOWN:
        fits = shape.family in known.families and shape.vocabulary in known.vocabularies
        if fits and known.parameters * QUANTISED_BYTES["int6"] <= most:
            return known
    return None


def _copies(repository: str, target: str) -> list[Path]:
    """GGUF files come first, beside the target or in the hub's cache: they open without torch."""
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    files, folders = list[Path](), list[Path]()
    with suppress(OSError):
        if (beside := Path(target).expanduser()).exists():
            files += sorted(beside.absolute().parent.iterdir())
    with suppress(OSError, CacheNotFound):
        for cached in scan_cache_dir(constants.HF_HUB_CACHE).repos:
            for revision in sorted(cached.revisions, key=lambda each: -each.last_modified):
                cached_files = [file.file_path for file in revision.files]
                files += cached_files
                has_weights = any(file.suffix == ".safetensors" for file in cached_files)
                if cached.repo_id == repository and has_weights:
                    folders.append(revision.snapshot_path)
    model = re.escape(Path(repository).name)
    named = re.compile(rf"(?i)(?:[a-z-]+_)?{model}[-._]({'|'.join(_TYPES)})\.gguf")
    ranks = {f: _TYPES.index(found[1].lower()) for f in files if (found := named.fullmatch(f.name))}
    return [*sorted(ranks, key=ranks.__getitem__), *folders]

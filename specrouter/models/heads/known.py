"""Tells a head from a model, and opens it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from specrouter.errors import SetupError, first_line
from specrouter.models.heads.assistant import Assistant
from specrouter.models.heads.dflash import DFlash
from specrouter.models.heads.eagle3 import Eagle3
from specrouter.models.heads.head import Head
from specrouter.models.heads.medusa import Medusa
from specrouter.models.heads.mtp import Mtp
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources import hub
from specrouter.models.sources.gguf import locating
from specrouter.models.sources.source import Source

log = logging.getLogger(__name__)

_KINDS = (Assistant, DFlash, Eagle3, Medusa)
_PREDICTING = ("qwen3_5", "qwen3_next")  # The families that have a layer for that.
_SPECULATORS = "speculators_model_type"  # In the config of every head that that library writes.
_OWN = "mtp"  # The name in chains of a head that came with the target.


def is_head(name: str) -> bool:
    """Its config must have been fetched."""
    config = _config(name)
    return _SPECULATORS in config or any(kind.recognises(config) for kind in _KINDS)


def open_head(name: str, target: Source) -> Head:
    config = _config(name)
    if not (kind := next((kind for kind in _KINDS if kind.recognises(config)), None)):
        raise SetupError(
            f"{name} is a {config[_SPECULATORS]!r:.40} head, which is not supported; of those that "
            "speculators trains, choose an eagle3 or a dflash one"
        )
    with _explained(name):
        return kind(name, hub.fetch_folder(name), target, config)


def open_gguf_head(name: str, target: Source) -> Head:
    from specrouter.models.sources.gguf.head import GgufHead  # Only it needs the gguf package.

    with _explained(name):
        file = GgufHead(name)
        if config := file.checkpoint_config():
            kind = next(kind for kind in (Assistant, DFlash, Eagle3) if kind.recognises(config))
            return kind(name, file, target, config)
        if not target.architecture.family.startswith(_PREDICTING):
            raise SetupError(f"{name} is a layer of a Qwen model, and does not fit {target.name}")
        return Mtp(name, target, file.as_prediction_layer(target))


def with_head_beside(spec: PoolSpec, target: Source) -> tuple[PoolSpec, dict[str, Source]]:
    """For a GGUF model that was named alone and holds no head: its pool with any head that lies
    beside its file, and that head's source. Nothing is downloaded."""
    has_own, file = any(drafter.name == _OWN for drafter in spec.drafters), min(target.files)
    if has_own or not (spec.open_to_drafters and locating.is_gguf(str(file))):
        return spec, {}
    for path in locating.heads_beside(file):
        try:
            head = open_gguf_head(str(path), target)
        except SetupError as error:  # A folder may hold the heads of other models too.
            log.debug("Passing over %s", error)
            continue
        log.info("Found the head %s", path)
        drafter = ModelSpec(locating.short_name(path.name), str(path), "auto", automatic=True)
        return replace(spec, drafters=(drafter, *spec.drafters)), {drafter.model: head}
    for name in locating.heads_in_repository(target.name, file)[:1]:
        log.info("Its repository has a head that should make this faster: add --draft %s", name)
    return spec, {}


def with_own_head(spec: PoolSpec, target: Source) -> tuple[PoolSpec, dict[str, Source]]:
    """The pool with any head that the target's checkpoint holds, and that head's source."""
    taken = any(model.name == _OWN for model in (spec.target, *spec.drafters))
    if taken or not target.architecture.family.startswith(_PREDICTING):
        return spec, {}
    try:
        with _explained(name := f"the MTP layer of {target.name}"):
            if not (layer := target.prediction_layer()):
                return spec, {}
            head = Mtp(name, target, layer)
    except SetupError as error:
        log.warning("Leaving out %s: %s", _OWN, error)
        return spec, {}
    drafter = ModelSpec(_OWN, name, "auto", automatic=True)
    return replace(spec, drafters=(drafter, *spec.drafters)), {name: head}


def _config(name: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):  # Opening it as a model will say why.
        if path := hub.fetched_config(name):
            return dict(json.loads(path.read_bytes()))
    return {}


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SetupError(f"cannot read {name} as a head: {cause}") from error

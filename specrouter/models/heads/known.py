"""Tells a head from a model, and opens it."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from specrouter.errors import SetupError, first_line
from specrouter.models.heads.assistant import Assistant
from specrouter.models.heads.eagle3 import Eagle3
from specrouter.models.heads.head import Head
from specrouter.models.heads.medusa import Medusa
from specrouter.models.heads.mtp import Mtp
from specrouter.models.pool_file import ModelSpec, PoolSpec
from specrouter.models.sources import hub
from specrouter.models.sources.source import Source

log = logging.getLogger(__name__)

_KINDS = (Assistant, Eagle3, Medusa)
_OWN = "mtp"  # The name in chains of a head that came with the target.


def is_head(name: str) -> bool:
    """Its config must have been fetched."""
    config = _config(name)
    return any(kind.recognises(config) for kind in _KINDS)


def open_head(name: str, target: Source) -> Head:
    config = _config(name)
    kind = next(kind for kind in _KINDS if kind.recognises(config))
    with _explained(name):
        return kind(name, hub.fetch_folder(name), target, config)


def with_own_head(spec: PoolSpec, target: Source) -> tuple[PoolSpec, dict[str, Source]]:
    """The pool with any head that the target's checkpoint holds, and that head's source."""
    taken = any(model.name == _OWN for model in (spec.target, *spec.drafters))
    if taken or not target.architecture.family.startswith("qwen3_5"):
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
        raise SetupError(f"cannot read {name} as a head: {first_line(error)}") from error

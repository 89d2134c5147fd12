"""What each GPU of this machine can run."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from specrouter.models import machine
from specrouter.models.pool_file import PoolSpec

log = logging.getLogger(__name__)

_AMPERE = (8, 0)  # The first with bfloat16, and with the asynchronous copies that the kernels use.


class Card(NamedTuple):
    bfloat16: bool = True
    obstacle: str | None = "it is not on an NVIDIA GPU"  # To our own kernels, if there is any.


def may_use_gpu(pool: PoolSpec, backend: str) -> bool:
    """If not, the GPUs are left alone. A copy of the target lies wherever the target does."""
    for model in (pool.target, *(each for each in pool.drafters if not each.from_target)):
        is_native = (backend if model.backend == "auto" else model.backend) == "native"
        if model.device != "cpu" and not (model.device == "auto" and is_native):
            return True
    return False


def cards_of(devices: Iterable[str]) -> dict[str, Card]:
    """Triton's interpreter makes a very slow one of the CPU, for tests."""
    gpus = [device for device in devices if device.startswith("cuda")]
    if not gpus:
        return {"cpu": Card(obstacle=None)} if os.environ.get("TRITON_INTERPRET") == "1" else {}
    if missing := missing_for_triton():
        log.warning("The GPU will be several times slower than it could be: %s", missing)
    old = Card(False, "its GPU is older than Ampere")
    return {gpu: old if machine.capability(gpu) < _AMPERE else Card(True, missing) for gpu in gpus}


def missing_for_triton() -> str | None:
    """At its first launch, Triton builds a small C extension."""
    if not find_spec("triton"):
        return "Triton is missing; pip install triton"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's.
    if not Path(sysconfig.get_path("include", scheme), "Python.h").is_file():
        return "Triton needs Python.h; install python3-dev"
    return None

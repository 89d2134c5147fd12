"""Checks a request's sampling settings, and fills in those that it leaves out."""

import logging
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any

from specrouter.engine.options import Options
from specrouter.errors import RequestError, SetupError
from specrouter.models.pool import Pool
from specrouter.sampling.settings import Sampling

log = logging.getLogger(__name__)

MAX_BIASES = 16384

RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, 2**63),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "repeat_last_n": (Integral, -1, 2**31),
    "min_tokens": (Integral, 0, 2**31),
    "seed": (Integral, -(2**63), 2**64),
}
SAMPLING_FIELDS = frozenset(field.name for field in fields(Sampling))

_FROM_CHECKPOINTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FROM_OPERATORS = (*_FROM_CHECKPOINTS, "presence_penalty", "frequency_penalty")
_NO_SEED = -1
_SUPPRESSING_BIAS = -1e9  # Finite, for a grammar that allows nothing else.


def build_sampling(
    settings: Mapping[str, Any],
    defaults: Mapping[str, float],
    vocabulary: int,
    suppressed: Collection[int],
) -> Sampling:
    """The tokens that are `suppressed` get a bias that nothing outweighs."""
    for name in settings.keys() - SAMPLING_FIELDS:
        raise RequestError(f"there is no setting named {name}", name)
    given: dict[str, Any] = dict(defaults) | {k: v for k, v in settings.items() if v is not None}
    for name in given.keys() & RANGES.keys():
        check_number(name, given[name], *RANGES[name])
        given[name] = (float if RANGES[name][0] is Real else int)(given[name])
    sampling = Sampling(**given)
    if len(sampling.logit_bias) > MAX_BIASES:
        raise RequestError(f"logit_bias takes at most {MAX_BIASES} tokens", "logit_bias")
    check_tokens("logit_bias", list(sampling.logit_bias), vocabulary)
    for bias in sampling.logit_bias.values():
        check_number("logit_bias", bias, Real, -100, 100)
    if suppressed:
        biases = {**sampling.logit_bias, **dict.fromkeys(suppressed, _SUPPRESSING_BIAS)}
        sampling = replace(sampling, logit_bias=biases)
    unseeded = sampling.seed in (None, _NO_SEED)
    return replace(sampling, seed=secrets.randbits(63)) if unseeded else sampling


def check_defaults(options: Options) -> None:
    """Before any model is loaded."""
    if options.generation_config not in ("auto", "none"):
        raise SetupError(f"generation_config is {options.generation_config!r}; use auto or none")
    for name, value in (options.override_generation_config or {}).items():
        if name not in _FROM_OPERATORS:
            allowed = ", ".join(_FROM_OPERATORS)
            raise SetupError(f"override_generation_config cannot set {name!r}; use {allowed}")
        try:
            check_number(name, value, *RANGES[name])
        except RequestError as error:
            raise SetupError(f"in override_generation_config, {error}") from error


def sampling_defaults(pool: Pool, options: Options) -> dict[str, float]:
    """The checkpoint's, under the operator's."""
    stored = pool.source.sampling if options.generation_config == "auto" else {}
    defaults = {name: stored[name] for name in _FROM_CHECKPOINTS if stored.get(name) is not None}
    for name, value in list(defaults.items()):
        try:
            check_number(name, value, *RANGES[name])
        except RequestError as error:
            log.warning("Ignoring a sampling default of the checkpoint's: %s", error)
            del defaults[name]
    if defaults := defaults | dict(options.override_generation_config or {}):
        log.info("Sampling defaults: %s", ", ".join(f"{k} {v:g}" for k, v in defaults.items()))
    return defaults


def check_number(param: str, value: Any, kind: type, least: float, most: float) -> None:
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= number <= most:
        noun = "a whole number" if kind is Integral else "a number"
        raise RequestError(f"{param} must be {noun} from {least} to {most}", param)


def check_tokens(param: str, tokens: Sequence[Any], vocabulary: int) -> None:
    if not all(isinstance(t, int | Integral) and 0 <= int(t) < vocabulary for t in tokens):
        raise RequestError(f"{param} must hold token ids from 0 to {vocabulary - 1}", param)

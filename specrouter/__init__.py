"""Faster answers from a large language model, without changing one token."""

from specrouter.engine.options import Options
from specrouter.engine.request import Output
from specrouter.errors import BusyError, EngineError, RequestError, SetupError, SpecRouterError
from specrouter.library import SpecRouter
from specrouter.sampling.logprobs import Logprob

__all__ = [
    "BusyError",
    "EngineError",
    "Logprob",
    "Options",
    "Output",
    "RequestError",
    "SetupError",
    "SpecRouter",
    "SpecRouterError",
]

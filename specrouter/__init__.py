"""Faster answers from a large language model, without changing one token."""

from specrouter.engine.options import Options
from specrouter.engine.request import Output
from specrouter.engine.router import SpecRouter
from specrouter.errors import EngineError, RequestError, SetupError, SpecRouterError

__all__ = [
    "EngineError",
    "Options",
    "Output",
    "RequestError",
    "SetupError",
    "SpecRouter",
    "SpecRouterError",
]

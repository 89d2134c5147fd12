"""Faster answers from a large language model, without changing one token."""

from importlib import import_module
from typing import TYPE_CHECKING

from specrouter.errors import BusyError, EngineError, RequestError, SetupError, SpecRouterError

# These bring in the engine, which `specrouter --version` and a client of a server do not need.
_ON_FIRST_USE = {
    "Logprob": "specrouter.sampling.logprobs",
    "Options": "specrouter.engine.options",
    "Output": "specrouter.engine.request",
    "ParsedOutput": "specrouter.parsed_output",
    "SpecRouter": "specrouter.library",
    "ToolCall": "specrouter.parsed_output",
}

if TYPE_CHECKING:
    from specrouter.engine.options import Options
    from specrouter.engine.request import Output
    from specrouter.library import SpecRouter
    from specrouter.parsed_output import ParsedOutput, ToolCall
    from specrouter.sampling.logprobs import Logprob
else:

    def __getattr__(name: str) -> type:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]


__all__ = [
    "BusyError",
    "EngineError",
    "Logprob",
    "Options",
    "Output",
    "ParsedOutput",
    "RequestError",
    "SetupError",
    "SpecRouter",
    "SpecRouterError",
    "ToolCall",
]

"""The errors that users see. Each message is one line that names the cause."""


class SpecRouterError(Exception):
    """The base of every error that SpecRouter raises on purpose."""


class SetupError(SpecRouterError):
    """A pool, a model, a file or an option cannot be used."""


class RequestError(SpecRouterError):
    """A request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(SpecRouterError):
    """A valid request could not be finished."""


class BusyError(EngineError):
    """The queue is full. The same request may succeed later."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    is_heading = line.endswith(":")  # As with the checks of a model's config.
    return f"{line} {first_line(error.__cause__)}" if is_heading and error.__cause__ else line


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. torch has no one type for it."""
    said = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(words in str(error) for words in said)

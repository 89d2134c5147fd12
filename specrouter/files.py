"""Finding the files that ship with the package, and reading and writing the user's."""

import os
from pathlib import Path

from specrouter.errors import SetupError


def shipped(folder: str) -> Path:
    """`chains` or `profiles`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def read_text(path: Path) -> str:
    try:
        return decoded(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def decoded(data: bytes, name: str, first_line: int = 1) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, as text with plain line feeds."""
    import webencodings  # `make test-gpu` runs without it.

    try:
        text: str = webencodings.decode(data, webencodings.UTF8, "strict")[0]
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise SetupError(f"{name}, line {line}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        line = first_line + text.count("\n", 0, text.index("\0"))
        raise SetupError(
            f"{name}, line {line}: a NUL character, so not UTF-8 text; save it as UTF-8 with none"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    """Replaces a file whole, or leaves it as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    """Fails now, rather than after the work whose result is to go there."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SetupError(f"cannot write {path}; name a file in a folder that you can write to")

"""Finding the files that ship with the package, and reading and writing the user's."""

import codecs
import os
from pathlib import Path

from specrouter.errors import SetupError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def shipped(folder: str) -> Path:
    """`chains` or `profiles`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def read_text(path: Path) -> str:
    """A file's text with plain line feeds, in UTF-8 unless a byte-order mark says otherwise."""
    try:
        data = path.read_bytes()
        encoding = next((e for mark, e in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
        text = data.decode(encoding)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8")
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

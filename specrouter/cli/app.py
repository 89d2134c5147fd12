"""The `specrouter` command."""

import io
import logging
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from specrouter.cli.command import Command
from specrouter.cli.terminal import printable
from specrouter.errors import SpecRouterError
from specrouter.monitoring.logs import configure_logs

# Each is a function in the module of its name.
COMMANDS = ("serve", "chat", "generate", "batch", "pools", "profile", "bench")
_EPILOG = (
    "Each option has a variable too: --kv-dtype is SPECROUTER_KV_DTYPE. The usual flags of "
    "llama.cpp and vLLM, such as -m, -hf, -c and -t, are taken as well."
)
# transformers imports torchao wherever it is installed, and these then warn of unused kernels.
_NOISY = ("torchao", "torch.utils._pytree")


def build_app(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Its tables cut long names short.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_specrouter)
    for name in commands:
        function = getattr(import_module(f"specrouter.cli.{name}"), name)
        app.command(cls=Command, epilog=_EPILOG if name != "pools" else None)(function)
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command, so it is built only for those who import it."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return build_app()


def main() -> None:
    configure_logs()
    for name in _NOISY:
        logging.getLogger(name).setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every character.
        sys.stdout.reconfigure(errors="replace")
    # Only the command that runs is imported, so that a small one never waits for the engine.
    first = sys.argv[1:2]
    needed = (
        () if first == ["--version"] else [name for name in first if name in COMMANDS] or COMMANDS
    )
    try:
        sys.exit(build_app(needed)(standalone_mode=False))
    except SpecRouterError as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: not enough memory; choose a smaller pool, or lower --kv-memory")
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:  # Even asking whether it exists can fail.
            sys.exit(f"Error: cannot use {printable(str(error.filename))}: {error.strerror}")
        if not hasattr(error, "format_message"):  # typer's usage errors have no public base class.
            raise
        if message := error.format_message():
            stop = "" if message.endswith((".", "?")) else "."
            print(f"Error: {printable(message)}{stop} See --help.", file=sys.stderr)
        sys.exit(2)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("specrouter", version("specrouter"))
        raise typer.Exit


def _specrouter(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Faster answers from a large language model, without changing one token."""

"""The `specrouter` command."""

import io
import sys

import typer

from specrouter.cli.bench import bench
from specrouter.cli.generate import generate
from specrouter.cli.profile import profile
from specrouter.cli.serve import serve
from specrouter.errors import SpecRouterError
from specrouter.monitoring.logs import configure_logs

app = typer.Typer(
    help="Faster answers from a large language model, without changing one token.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, generate, profile, bench):
    app.command()(command)


def main() -> None:
    configure_logs()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has every character.
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(app(standalone_mode=False))
    except SpecRouterError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: not enough memory; choose a smaller pool, or lower --kv-memory")
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors have no public base class.
            raise
        if message := error.format_message():
            print(f"Error: {message} See --help.", file=sys.stderr)
        sys.exit(2)

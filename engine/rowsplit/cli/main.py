"""The `rowsplit` command. A command's module is imported only when it is the one that is run."""

import atexit
import gc
import importlib
import os
import sys
from typing import Annotated

import typer

from rowsplit.cli.command import Command
from rowsplit.errors import InputError, RowsplitError

COMMANDS = (
    "run",
    "serve",
    "plan",
    "bench",
    "perplexity",
    "check",
    "devices",
    "convert",
    "compile",
    "test-ops",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version  # Slow to import.

        print(f"rowsplit {version('rowsplit')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Run one GGUF language model across any devices."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's tables cut long flags short at 80 columns.
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        function = name.replace("-", "_")
        app.command(name, cls=Command)(getattr(importlib.import_module(f"rowsplit.cli.{function}"), function))
    return app


def main() -> None:
    if sys.argv[1:2] == ["plan"]:
        # Its modules and plans all stay in use to the end, so looking for garbage would only cost time.
        gc.disable()
        atexit.register(gc.freeze)
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's would start and spin for nothing.
    try:
        build_app(tuple(name for name in sys.argv[1:2] if name in COMMANDS) or COMMANDS)(prog_name="rowsplit")
    except (RowsplitError, OSError) as error:  # The latter: a full disk, too many open files.
        print(f"rowsplit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)

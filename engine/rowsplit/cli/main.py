"""The `rowsplit` command. A command's module is imported only when it is the one that is run."""

import importlib
import sys

import typer

from rowsplit.errors import InputError, RowsplitError

COMMANDS = ("run", "serve", "plan", "bench", "check", "devices", "convert", "compile", "test-ops")


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help="Run one GGUF language model across any devices.")(lambda: None)
    for name in names:
        function = name.replace("-", "_")
        app.command(name)(getattr(importlib.import_module(f"rowsplit.cli.{function}"), function))
    return app


def main() -> None:
    try:
        build_app(tuple(name for name in sys.argv[1:2] if name in COMMANDS) or COMMANDS)(prog_name="rowsplit")
    except RowsplitError as error:
        print(f"rowsplit: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)

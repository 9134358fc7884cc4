"""The `flowsim` command, before its subcommands."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from flowsim.support.garbage import collecting_rarely
from flowsim.support.passwords import without_passwords


@contextmanager
def _hiding_passwords() -> Iterator[None]:
    """Masks passwords in a usage error, which quotes the unexpected word. That may be a URL."""
    try:
        yield
    except Exception as error:
        if isinstance(message := vars(error).get("message"), str):
            vars(error)["message"] = without_passwords(message)
        raise


def _names_python_code(words: Sequence[str]) -> bool:
    options = ("--app", "--check", "--processor")
    return any(".py:" in word or word.partition("=")[0] in options for word in words)


def _restart_with_fixed_hashes() -> None:
    """Replaces this process by one in which strings hash alike in every run.

    Otherwise a user's loop over a set goes in a new order each time. The hash seed can be set only
    before Python starts. A study's worker processes inherit it.
    """
    environment, options = dict(os.environ), sys.orig_argv[1:]
    if sys.flags.ignore_environment:  # as under pipx, which starts scripts with -E
        environment = {name: os.environ[name] for name in os.environ if name[:6] != "PYTHON"}
        options = [*{"-E": [], "-I": ["-s", "-P"]}.get(options[0], options[:1]), *options[1:]]
    os.execve(sys.executable, [sys.executable, *options], {**environment, "PYTHONHASHSEED": "0"})


class _CommandGroup(TyperGroup):
    def main(self, args: Sequence[str] | None = None, *rest: Any, **settings: Any) -> Any:
        if args is not None:  # the process is someone else's, such as a test's
            return super().main(args, *rest, **settings)
        has_python_code = _names_python_code(sys.argv[1:])
        if has_python_code and not os.environ.get("PYTHONHASHSEED"):
            _restart_with_fixed_hashes()
        with collecting_rarely():
            try:
                return super().main(args, *rest, **settings)
            finally:
                # Freeing a run's objects at exit takes a tenth as long as the run did. Only
                # users' code may need it, as to flush a file that it has left open.
                if not has_python_code:
                    gc.freeze()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _hiding_passwords():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _hiding_passwords():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version
        from importlib.util import find_spec

        own, scripts = version("bullmq-flowsim"), version("bullmq")
        build = "compiled" if find_spec("flowsim.compiled__mypyc") else "not compiled"
        typer.echo(f"flowsim {own} ({build}), scripts from bullmq {scripts}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate BullMQ flows in virtual time."""

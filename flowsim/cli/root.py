"""The `flowsim` command, before its subcommands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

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


class _CommandGroup(TyperGroup):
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

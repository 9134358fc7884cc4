"""The commands."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import flowsim
from flowsim.cli.session import (
    UNMET,
    Bullmq,
    Engine,
    File,
    Overwrite,
    Processors,
    Progress,
    Seed,
    Session,
    echo,
)
from flowsim.errors import InputError
from flowsim.markup import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"flowsim {version('bullmq-flowsim')}, scripts from bullmq {version('bullmq')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Simulate BullMQ flows in virtual time."""


@app.command()
def run(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="YAML or JSON scenarios.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON a file.")] = False,
    csv: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the result's tables there.")
    ] = None,
    overwrite: Overwrite = False,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Run scenarios and check their `expect`.

    Exits 0 if all is as expected, 1 if an expectation fails or a run would never end, and 2
    on bad input.
    """
    from flowsim.results.export import json_line

    session = Session(seed, engine, bullmq, processors, progress)
    if csv:
        with session.reporting():
            _check_csv_names(files, csv, overwrite)
        session.exit_if_failed()
    for number, file in enumerate(files):
        with session.reporting(file):
            result = session.run(file)
            if as_json:
                typer.echo(json_line(result._record, {"file": printable(file)}))
            else:
                echo("\n" * (number > 0) + f"{printable(file)}\n\n{result}")
            session.judge(file, result, aloud=as_json)
            if csv:
                result.to_csv(csv, _stem(file), overwrite=overwrite)
    session.exit()


@app.command()
def explain(
    file: File,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Say why a scenario ends as it does, and what to change. Exits as `run` does."""
    session = Session(seed, engine, bullmq, processors, progress)
    with session.reporting(file):
        result = session.run(file)
        echo(result.explain())
        session.judge(file, result, aloud=True)
    session.exit()


@app.command()
def report(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    overwrite: Overwrite = False,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Write one self-contained HTML page about a run. Exits as `run` does."""
    session = Session(seed, engine, bullmq, processors, progress)
    with session.reporting(file):
        result = session.run(file)
        result.report(Path(file).name).save(output, overwrite=overwrite)
        echo(f"Wrote {printable(str(output))}")
        session.judge(file, result, aloud=True)
    session.exit()


@app.command()
def compare(
    file: File,
    children: Annotated[
        list[str] | None,
        typer.Option(
            "--child", metavar="GLOB", help="Children to vary; by default those that fail."
        ),
    ] = None,
    fail: Annotated[bool, typer.Option("--fail", help="Make those children fail.")] = False,
    figure: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the figure as PNG, SVG or PDF.")
    ] = None,
    overwrite: Overwrite = False,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Run a scenario under each failure policy, with the same random draws."""
    session = Session(seed, engine, bullmq, processors, progress)
    with session.reporting(file):
        with redirect_stdout(sys.stderr):
            comparison = flowsim.compare(file, children or (), fail=fail, **session.options)
        echo(comparison)
        if figure:
            from flowsim.results.plots.style import save

            save(comparison.plot, figure, overwrite)
    session.exit()


@app.command()
def diff(
    left: File,
    right: File,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Show where the runs of two scenarios first differ. Exits 1 if they do."""
    session = Session(seed, engine, bullmq, processors, progress)
    results = []
    for file in (left, right):
        with session.reporting(file):
            results.append(session.run(file))
    session.exit_if_failed()
    echo(difference := results[0].diff(results[1]))
    raise typer.Exit(UNMET if difference else 0)


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from flowsim.scenario.model import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def _stem(file: str) -> str:
    return Path(file).stem.removesuffix(".flow")


def _check_csv_names(files: list[str], folder: Path, overwrite: bool) -> None:
    from flowsim.results.export import csv_paths
    from flowsim.results.result import TABLES

    stems: dict[str, str] = {}
    for file in files:
        if _stem(file) in stems:
            other = stems[_stem(file)]
            raise InputError(f"{other} and {file} would write the same CSV files. Run them apart.")
        stems[_stem(file)] = file
        csv_paths(folder, _stem(file), TABLES, overwrite)

"""The commands."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import flowsim
from flowsim.cli.session import (
    INTERRUPTED,
    SAVED,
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
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help=f"Save each result there, as NAME{SAVED}.")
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
    with session.reporting():
        _check_outputs(files, csv, save, overwrite)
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
            if save:
                result.save(save / f"{_stem(file)}{SAVED}", overwrite=overwrite)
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
def explore(
    file: File,
    save: Annotated[
        Path | None, typer.Option(metavar="FOUND.yaml", help="Write the simplest find there.")
    ] = None,
    may_fail: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Jobs that may fail; by default all children."),
    ] = None,
    vary: Annotated[
        str, typer.Option(help="What to vary, with commas between.")
    ] = "failures,durations,order,crashes",
    max_faults: Annotated[int, typer.Option(min=0, help="The most faults in one run.")] = 3,
    max_runs: Annotated[int, typer.Option(min=1, help="The most runs, shrinking aside.")] = 1000,
    processes: Annotated[int | None, typer.Option(min=1, help="By default, all cores.")] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write how each job's failure ends.")
    ] = None,
    overwrite: Overwrite = False,
    seed: Seed = None,
    engine: Engine = "memory",
    bullmq: Bullmq = None,
    processors: Processors = None,
    progress: Progress = True,
) -> None:
    """Search for a run that breaks `expect`, or else ends stuck. Exits 1 if there is one."""
    from flowsim.results.export import check_free, write_csv

    session = Session(seed, engine, bullmq, processors, progress)
    with session.reporting(file):
        for path in filter(None, (save, table)):
            check_free(path, overwrite)
        kinds: Any = [word.strip() for word in vary.split(",")]
        with redirect_stdout(sys.stderr):
            found = flowsim.explore(
                file,
                may_fail=may_fail or (),
                vary=kinds,
                max_faults=max_faults,
                max_runs=max_runs,
                processes=processes,
                **session.options,
            )
        echo(found)
        session.status = UNMET if found else INTERRUPTED * found.interrupted
        if table:
            write_csv(found.failures, table)
        if save and found:
            found.finds[0].save(save, overwrite=overwrite)
            echo(f"\nWrote the first to {printable(str(save))}")
    session.exit()


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from flowsim.scenario.model import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def _stem(file: str) -> str:
    return Path(file).stem.removesuffix(".flow")


def _check_outputs(files: list[str], csv: Path | None, save: Path | None, overwrite: bool) -> None:
    from flowsim.results.export import check_free, csv_paths
    from flowsim.results.result import TABLES

    stems: dict[str, str] = {}
    for file in files if csv or save else ():
        if (stem := _stem(file)) in stems:
            raise InputError(
                f"{stems[stem]} and {file} would write the same files. Run them apart."
            )
        stems[stem] = file
        if csv:
            csv_paths(csv, stem, TABLES, overwrite)
        if save:
            check_free(save / f"{stem}{SAVED}", overwrite)

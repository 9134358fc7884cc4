"""The commands that make many runs."""

from collections.abc import Callable, Sized
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import flowsim
from flowsim.cli.invocation import (
    BAD_INPUT,
    INTERRUPTED,
    NO_FILE,
    UNMET,
    Check,
    File,
    Invocation,
    Overwrite,
    Runnable,
    command,
    complain,
    time_option,
)
from flowsim.cli.user_functions import import_function
from flowsim.support.errors import InputError
from flowsim.support.markup import printable

Figure = Annotated[
    Path | None, typer.Option("--output", "-o", help="Save the figure as PNG, SVG or PDF.")
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="A scenario, or FILE.py:FUNCTION that builds one or a Simulation."
    ),
]
Processes = Annotated[int | None, typer.Option(min=1, help="By default, all cores.")]
Seeds = Annotated[int, typer.Option(min=1, help="How many seeds to run each variant with.")]
Table = Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Write the table there.")]
Warmup = Annotated[str, typer.Option(metavar="TIME", help="Leave out this much of each run.")]


@command()
def compare(
    invocation: Invocation,
    file: Model,
    children: Annotated[
        list[str] | None,
        typer.Option(
            "--child", metavar="GLOB", help="Children to vary; by default those that fail."
        ),
    ] = None,
    fail: Annotated[bool, typer.Option("--fail", help="Make those children fail.")] = False,
    figure: Figure = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a scenario under each failure policy. The random draws stay the same."""
    save = _figure_writer(figure, overwrite)
    comparison = flowsim.compare(_model(file), children or (), fail=fail, **invocation.options)
    invocation.echo(comparison)
    save(comparison.plot)


@command()
def explore(
    invocation: Invocation,
    file: Runnable = NO_FILE,
    check: Check = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOUND.yaml", help="Write the simplest find there.")
    ] = None,
    may_fail: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Jobs that may fail; by default all children."),
    ] = None,
    vary: Annotated[
        str, typer.Option(help="What to vary, with commas between. There is also data-loss.")
    ] = "failures,durations,order,crashes,freezes,outages,shutdowns,hangs",
    max_faults: Annotated[int, typer.Option(min=0, help="The most faults in one run.")] = 3,
    max_runs: Annotated[
        int | None,
        typer.Option(min=1, help="The most runs. By default 1,000, or fewer if they are costly."),
    ] = None,
    processes: Processes = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write how each job's failure ends.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Search for faults that make a run go wrong. Exits 1 on a find.

    A run goes wrong if it breaks `expect` or a check, or else if it ends stuck. FILE.py:FUNCTION
    may also be a function that builds a Simulation.
    """
    from flowsim.results.export import check_outputs, write_csv

    check_outputs(overwrite, save, table)
    kinds: Any = [word.strip() for word in vary.split(",")]
    source, options = invocation.source(file)
    found = flowsim.explore(
        options.pop("app") or source if ".py:" in file else source,
        import_function(check, f"--check {check}") if check else None,
        may_fail=may_fail or (),
        vary=kinds,
        max_faults=max_faults,
        max_runs=max_runs,
        processes=processes,
        **options,
    )
    try:
        if save and found:  # before printing, so that the replay command names the file
            found.finds[0].save(save, overwrite=overwrite)
    finally:
        invocation.echo(found)
    invocation.status = (
        UNMET if found else _status([*found.errors, *found.unrepeated], found.stopped_by)
    )
    if table:
        write_csv(found.failures, table)
    if save and found:
        invocation.echo(f"\nWrote the first to {printable(str(save))}")


@command()
def sweep(
    invocation: Invocation,
    file: Model,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B,...",
            help="load, width, depth, workers, concurrency, limiter, failure_rate or policy, with"
            " @TARGET if need be; or a path such as behaviors[0].duration. May be repeated.",
        ),
    ] = None,
    seeds: Seeds = 20,
    warmup: Warmup = "0",
    csv: Table = None,
    runs: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each run there.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="queue|flow", help="Give the table by queue, or by kind of flow."),
    ] = None,
    figure: Figure = None,
    metric: Annotated[str, typer.Option(help="What the figure shows.")] = "end_time",
    processes: Processes = None,
    overwrite: Overwrite = False,
) -> None:
    """Run a scenario with each combination of some parameters. The seeds stay the same."""
    from flowsim.results.export import check_outputs, write_csvs
    from flowsim.studies.sweeps.tables import Metric
    from flowsim.support.validation import validate

    chosen = validate(Metric, metric, "--metric")
    validate(Literal["queue", "flow"] | None, by, "--by")
    check_outputs(overwrite, csv, runs, figure)
    save = _figure_writer(figure, overwrite)
    found = flowsim.sweep(
        _model(file),
        _ranges(vary or []),
        seeds=seeds,
        warmup=time_option(warmup),
        processes=processes,
        **invocation.options,
    )
    invocation.echo(found.text(by))
    table = found.table if by is None else found.queues if by == "queue" else found.flows
    invocation.status = _status(found.runs["error"].dropna(), found.stopped_by)
    tables = {csv: table, runs: found.runs}
    write_csvs({path: table for path, table in tables.items() if path})
    save(partial(found.plot, chosen))


@command(without=["until"])  # every flow must have time to finish
def fewest_workers(
    invocation: Invocation,
    file: Model,
    deadline: Annotated[str, typer.Option(metavar="TIME", help="Such as 30s, from a flow's add.")],
    share: Annotated[float, typer.Option(help="The share of flows that must meet it.")] = 0.95,
    queue: Annotated[str | None, typer.Option(help="Vary only this queue's workers.")] = None,
    load: Annotated[float | None, typer.Option(help="Multiply the arrivals by this.")] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, help="By default 100, or as few as 5 for a large scenario.")
    ] = None,
    warmup: Warmup = "0",
    figure: Figure = None,
    processes: Processes = None,
    overwrite: Overwrite = False,
) -> None:
    """Find how few workers meet a deadline. Exits 1 if no number does."""
    save = _figure_writer(figure, overwrite)
    answer = flowsim.fewest_workers(
        _model(file),
        time_option(deadline),
        share,
        queue=queue,
        load=load,
        seeds=seeds,
        warmup=time_option(warmup),
        processes=processes,
        **invocation.options,
    )
    invocation.echo(f"{answer.tried.text(with_caveats=False)}\n\n{answer}")
    invocation.status = _status(answer.tried.runs["error"].dropna(), answer.tried.stopped_by)
    if answer.workers is None:
        invocation.fail()
    save(answer.plot)


@command(without=["app", "node"])
def cost(invocation: Invocation, file: File) -> None:
    """Count what a scenario costs Redis. With a server for --engine, also measure it."""
    invocation.echo(flowsim.redis_cost(file, **invocation.options))


@command(only=["engine", "bullmq", "start", "progress"])
def bench(
    invocation: Invocation,
    shapes: Annotated[
        str, typer.Option(help="With commas between.")
    ] = "wide,balanced,random,chain",
    sizes: Annotated[str, typer.Option(help="In jobs, with commas between.")] = "100,1000,10000",
    workers: Annotated[int, typer.Option(min=1)] = 4,
    concurrency: Annotated[int, typer.Option(min=1)] = 25,
    duration: Annotated[str, typer.Option(metavar="TIME", help="Of each job.")] = "100ms",
    csv: Table = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure standard trees by size. It gives their time, and their cost to flowsim and Redis."""
    from flowsim.results.export import check_outputs, write_csv
    from flowsim.studies.cost.bench import as_text

    check_outputs(overwrite, csv)
    table = flowsim.bench(
        _from_yaml(f"[{shapes}]", "--shapes"),
        _from_yaml(f"[{sizes}]", "--sizes"),
        workers=workers,
        concurrency=concurrency,
        duration=time_option(duration),
        engine=invocation.options["engine"],
        bullmq=invocation.options["bullmq"],
        start=invocation.options["start"],
        progress=invocation.options["progress"],
    )
    invocation.echo(as_text(table))
    errors, stopped_by = table.attrs["errors"], table.attrs["stopped_by"]
    for problem in filter(None, [*errors, stopped_by]):
        complain(problem)
    invocation.status = _status(errors, stopped_by)
    if csv:
        write_csv(table, csv)


def _model(file: str) -> Any:
    """What a study is to run: a scenario's path, or the function that FILE.py:FUNCTION names."""
    if file.endswith(".py"):
        raise InputError(f"name the function too, as in {file}:build.")
    return import_function(file, file) if ".py:" in file else file


def _figure_writer(path: Path | None, overwrite: bool) -> Callable[[Callable[..., Any]], None]:
    """Checks the path before the study runs, and returns a function that saves a plot there."""
    if path is None:
        return lambda plot: None
    from flowsim.results.plots.style import check_figure_path, save

    check_figure_path(path, overwrite)
    return lambda plot: save(plot, path, overwrite)


def _status(errors: Sized, stopped_by: str | None) -> int:
    if len(errors):
        return BAD_INPUT
    return INTERRUPTED if stopped_by else 0


def _from_yaml(text: str, option: str) -> Any:
    """Reads an option's value as it would be read in a scenario file."""
    from flowsim.scenario.yaml_reader import read_yaml

    try:
        return read_yaml(text)
    except InputError as error:
        raise InputError(f"{option}: cannot read {text!r}: {error}") from None


def _ranges(options: list[str]) -> dict[str, list[Any]]:
    ranges = {}
    for option in options:
        name, _, values = map(str.strip, option.partition("="))
        if not values or name in ranges:
            raise InputError(f"--vary {option}: write NAME=A,B,C, once for each name.")
        listed = _from_yaml(f"[{values}]", f"--vary {name}")
        ranges[name] = [None if value == "none" else value for value in listed]
    return ranges

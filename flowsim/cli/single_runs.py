"""The commands that look at single runs."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

import flowsim
from flowsim.cli.invocation import (
    BAD_INPUT,
    NO_FILE,
    SAVED,
    UNMET,
    Allow,
    Check,
    File,
    Invocation,
    Overwrite,
    Progress,
    Runnable,
    complain,
    echo,
    time_option,
    with_invocation,
)
from flowsim.cli.root import app
from flowsim.support.errors import InputError
from flowsim.support.markup import printable
from flowsim.support.passwords import file_path


@app.command()
@with_invocation
def run(
    invocation: Invocation,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE...", help="Scenarios or applications.")
    ] = None,
    check: Check = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON a file.")] = False,
    csv: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the result's tables there.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help=f"Save each result there, as NAME{SAVED}.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Run scenarios or applications, and check their `expect`.

    Exits 0 if all is as expected, 1 if an expectation or an application fails or a run would
    never end, and 2 on bad input.
    """
    from flowsim.results.export import json_line

    files = files or [invocation.file_or_command(None)]
    with invocation.reporting():
        _check_outputs(files, csv, save, overwrite)
    invocation.exit_if_failed()
    for number, file in enumerate(files):
        with invocation.reporting(file):
            result = invocation.run(file, is_for_a_program=as_json)
            if as_json:
                typer.echo(json_line(result.record, {"file": printable(file)}))
            else:
                title = f"{printable(file)}\n\n" * (file != NO_FILE)
                echo("\n" * (number > 0) + f"{title}{result}")
            invocation.judge(file, result, aloud=as_json)
            if check:
                invocation.apply_check(file, result, check)
            if csv:
                result.to_csv(csv, _stem(file), overwrite=overwrite)
            if save:
                result.save(save / f"{_stem(file)}{SAVED}", overwrite=overwrite)
    invocation.exit()


@app.command()
@with_invocation
def explain(
    invocation: Invocation,
    file: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE|URL",
            help="A scenario, an application, or a live Redis as redis://USER:PASSWORD@HOST:PORT.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="For a URL: print JSON.")] = False,
    hung_after: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="For a URL: a job that is active this long is hung."),
    ] = None,
    trials: Annotated[
        list[int] | None,
        typer.Option(
            "--try", metavar="N", help="For a URL: try finding N's remedy on a simulated copy."
        ),
    ] = None,
) -> None:
    """Explain a run, or find what is stuck on a live Redis.

    For a scenario it exits as `run` does. A Redis is only read, and the status is 1 if something
    is stuck there and 2 if it cannot be read.
    """
    file = invocation.file_or_command(file)
    if "://" in file:
        with invocation.reporting():
            if invocation.run_options_given():
                raise InputError("a URL takes only --json, --hung-after, --try and --no-progress.")
            progress = invocation.options["progress"]
            triage = flowsim.explain(file, hung_after=time_option(hung_after), progress=progress)
            invocation.status = UNMET if triage.stuck else 0
            for number in trials or ():
                with invocation.reporting():  # the report is still worth printing
                    triage.try_remedy(number)
            if as_json:
                typer.echo(triage.to_json().encode())
            else:
                echo(triage)
        invocation.exit()
    with invocation.reporting(file):
        if re.fullmatch(r"[\w.-]+:\d+", file) and not Path(file).exists():
            raise InputError(f"there is no such file. For a Redis, write redis://{file}.")
        if as_json or hung_after or trials:
            raise InputError("--json, --hung-after and --try are for a Redis URL.")
        result = invocation.run(file)
        echo(result.explain())
        invocation.judge(file, result, aloud=True)
    invocation.exit()


@app.command()
@with_invocation
def report(
    invocation: Invocation,
    file: Runnable = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A page (.html), figure (.png, .svg, .pdf) or trace (.json)."
        ),
    ] = Path("report.html"),
    overwrite: Overwrite = False,
) -> None:
    """Write a run as an HTML page, a figure or a trace. Exits as `run` does."""
    file = invocation.file_or_command(file)
    with invocation.reporting(file):
        result = invocation.run(file)
        _write_report(result, Path(file).name, output, overwrite)
        echo(f"Wrote {printable(str(output))}")
        invocation.judge(file, result, aloud=True)
    invocation.exit()


@app.command()
@with_invocation
def diff(
    invocation: Invocation,
    left: File,
    right: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Without it, the first runs twice.")
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The BullMQ of the second run, such as an upgrade."),
    ] = None,
) -> None:
    """Show how two scenarios, or two versions of BullMQ, differ. Exits 1 if they do.

    With one file, the first run uses --bullmq and the second uses --to. Either one that is left
    out stands for flowsim's own BullMQ 6.
    """
    first = invocation.options["bullmq"]
    if right is None and not (first or to):
        complain("give a second file, or versions of BullMQ to compare with --bullmq and --to.")
        raise typer.Exit(BAD_INPUT)
    results = []
    for file, bullmq in (left, first), (right or left, to or (first if right else None)):
        invocation.options["bullmq"] = bullmq
        with invocation.reporting(file):
            results.append(invocation.run(file))
        if right is None:
            invocation.exit_if_failed()  # or a mistake in the file would be reported twice
    invocation.exit_if_failed()
    echo(difference := results[0].diff(results[1]))
    raise typer.Exit(UNMET if difference else 0)


@app.command()
def capture(
    url: Annotated[str, typer.Argument(help="Such as redis://USER:PASSWORD@HOST:PORT/DB.")],
    queue: Annotated[str | None, typer.Option(help="For one flow: the queue of the job.")] = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="For one flow: any of its jobs.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a model: how far back to go, as in 1d.")
    ] = None,
    watch: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a model: also watch for this long.")
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(
            help="The prefix of the keys. By default bull for a flow, and all for a model."
        ),
    ] = None,
    data: Annotated[bool, typer.Option("--data", help="Include data and return values.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write a file, in place of printing.")
    ] = None,
    overwrite: Overwrite = False,
    progress: Progress = True,
) -> None:
    """Turn a live Redis into a scenario.

    With --queue and --job it replays one flow, and otherwise it models the whole workload. It only
    reads.
    """
    from flowsim.results.export import check_free

    invocation = Invocation()
    with invocation.reporting():
        if output:
            check_free(output, overwrite)
        captured = flowsim.capture(
            url,
            queue,
            job,
            prefix=prefix,
            data=data,
            since=time_option(since),
            watch=time_option(watch),
            progress=progress,
        )
        if output:
            captured.save(output, overwrite=overwrite)
            if captured.check is not None:
                echo(captured["description"])
        else:
            typer.echo(str(captured).encode(), nl=False)
        if captured.differing:
            complain(captured["description"].rpartition("\n")[2])
    invocation.exit()


@app.command()
def node_setup(
    seed: Annotated[int, typer.Option(help="The seed of every test file's run.")] = 0,
    allow: Allow = None,
) -> None:
    """Print the path of a set-up file for vitest or jest.

    With it, a suite runs in virtual time and needs no Redis.
    """
    from flowsim.node.suites.setup_file import write_setup_file

    invocation = Invocation()
    with invocation.reporting():
        typer.echo(write_setup_file(seed, allow or []))
    invocation.exit()


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from flowsim.scenario.schema import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def _write_report(result: "flowsim.Result", title: str, path: Path, overwrite: bool) -> None:
    if path.suffix.lower() == ".json":
        result.to_trace(path, overwrite=overwrite)
    elif path.suffix.lower() in (".png", ".svg", ".pdf"):
        from flowsim.results.plots import overview, style

        style.save_figure(result.plot(figure=overview.blank_figure()), path, overwrite)
    else:
        result.report(title).save(path, overwrite=overwrite)


def _stem(file: str) -> str:
    return "node" if file == NO_FILE else Path(file).stem.removesuffix(".flow")


def _check_outputs(files: list[str], csv: Path | None, save: Path | None, overwrite: bool) -> None:
    from flowsim.results.export import check_free, csv_paths
    from flowsim.results.result import TABLES

    stems: dict[str, str] = {}
    for file in files if csv or save else ():
        if (stem := _stem(str(file_path(file)))) in stems:
            raise InputError(
                f"{stems[stem]} and {file} would write the same files. Run them apart."
            )
        stems[stem] = file
        if csv:
            csv_paths(csv, stem, TABLES, overwrite)
        if save:
            check_free(save / f"{stem}{SAVED}", overwrite)

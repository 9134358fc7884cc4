"""The commands that look at single runs."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

import flowsim
from flowsim.cli.invocation import (
    NO_FILE,
    SAVED,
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
from flowsim.support.passwords import file_path


@command()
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

    files = files or [NO_FILE]
    _check_outputs(files, csv, save, overwrite)
    for number, file in enumerate(files):
        with invocation.reporting(file):
            result = invocation.run(file, shows_node_output=not as_json)
            if as_json:
                invocation.write(json_line(result.record, {"file": printable(file)}) + b"\n")
            else:
                gap = "\n" if number else ""
                title = "" if file == NO_FILE else f"{printable(file)}\n\n"
                invocation.echo(f"{gap}{title}{result}")
            invocation.judge(file, result, aloud=as_json)
            if check:
                from flowsim.search.trials import failed_check

                if breach := failed_check(import_function(check, f"--check {check}"), result):
                    complain(f"{file}: {breach.message}.")
                    invocation.fail()
            if csv:
                result.to_csv(csv, _stem(file), overwrite=overwrite)
            if save:
                result.save(save / f"{_stem(file)}{SAVED}", overwrite=overwrite)


@command()
def explain(
    invocation: Invocation,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE|URL",
            show_default=False,
            help="A scenario, an application, or a live Redis as redis://USER:PASSWORD@HOST:PORT.",
        ),
    ] = NO_FILE,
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
    queues: Annotated[
        list[str] | None,
        typer.Option("--queue", metavar="NAME", help="For a URL: report only on this queue."),
    ] = None,
    prefix: Annotated[
        str | None, typer.Option(help="For a URL: report only on the queues with this prefix.")
    ] = None,
    ignored: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="NAME", help="For a URL: do not report on this queue."),
    ] = None,
) -> None:
    """Explain a run, or find what is stuck on a live Redis.

    For a scenario it exits as `run` does. A Redis is only read, and the status is 1 if something
    is stuck there and 2 if it cannot be read.
    """
    for_a_url = "--json, --hung-after, --try, --queue, --prefix and --ignore"
    if "://" not in file:
        if re.fullmatch(r"[\w.-]+:\d+", file) and not Path(file).exists():
            raise InputError(f"there is no such file. For a Redis, write redis://{file}.")
        if as_json or hung_after or trials or queues or prefix or ignored:
            raise InputError(f"{for_a_url} are for a Redis URL.")
        result = invocation.run(file)
        invocation.echo(result.explain())
        invocation.judge(file, result)
        return
    if invocation.run_options_given():
        raise InputError(f"a URL takes only --no-progress, {for_a_url}.")
    triage = flowsim.explain(
        file,
        hung_after=time_option(hung_after),
        queue=queues or (),
        prefix=prefix,
        ignore=ignored or (),
        progress=invocation.options["progress"],
    )
    if triage.needs_action:
        invocation.fail()
    for number in trials or ():
        with invocation.reporting():  # the report is still worth printing if this fails
            triage.try_remedy(number)
    if as_json:
        invocation.write(triage.to_json().encode() + b"\n")
    else:
        invocation.echo(triage)


@command()
def report(
    invocation: Invocation,
    file: Runnable = NO_FILE,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="A page (.html), figure (.png, .svg, .pdf) or trace (.json)."
        ),
    ] = Path("report.html"),
    overwrite: Overwrite = False,
) -> None:
    """Write a run as an HTML page, a figure or a trace. Exits as `run` does."""
    result = invocation.run(file)
    if output.suffix.lower() == ".json":
        result.to_trace(output, overwrite=overwrite)
    elif output.suffix.lower() in (".png", ".svg", ".pdf"):
        from flowsim.results.plots import overview, style

        style.save_figure(result.plot(figure=overview.blank_figure()), output, overwrite)
    else:
        result.report(Path(file).name).save(output, overwrite=overwrite)
    invocation.echo(f"Wrote {printable(str(output))}")
    invocation.judge(file, result)


@command()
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
        raise InputError(
            "give a second file, or versions of BullMQ to compare with --bullmq and --to."
        )
    results = []
    for file, bullmq in (left, first), (right or left, to or (first if right else None)):
        invocation.options["bullmq"] = bullmq
        with invocation.reporting(file):
            results.append(invocation.run(file))
        if right is None:
            invocation.exit_if_failed()  # or a mistake in the file would be reported twice
    invocation.exit_if_failed()
    invocation.echo(difference := results[0].diff(results[1]))
    if difference:
        invocation.fail()


@command(only=["progress"])
def capture(
    invocation: Invocation,
    url: Annotated[str, typer.Argument(help="Such as redis://USER:PASSWORD@HOST:PORT/DB.")],
    queue: Annotated[str | None, typer.Option(help="For one flow: the queue of the job.")] = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="For one flow: any of its jobs.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="For a model: where to start, as in 1d or 2026-03-02T14:00Z."
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a model: where to end. By default, now.")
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
) -> None:
    """Turn a live Redis into a scenario.

    With --queue and --job it replays one flow, and otherwise it models the whole workload. It only
    reads.
    """
    from flowsim.results.export import check_free

    if output:
        check_free(output, overwrite)
    captured = flowsim.capture(
        url,
        queue,
        job,
        prefix=prefix,
        data=data,
        since=time_option(since),
        until=time_option(until),
        watch=time_option(watch),
        progress=invocation.options["progress"],
    )
    if output:
        captured.save(output, overwrite=overwrite)
        if captured.check is not None:
            invocation.echo(captured["description"])
    else:
        invocation.write(str(captured).encode())
    if captured.mismatch:
        complain(captured.mismatch)


@command(only=["allow", "start"])
def node_setup(
    invocation: Invocation,
    seed: Annotated[int, typer.Option(help="The seed of every test file's run.")] = 0,
) -> None:
    """Print the path of a set-up file for vitest or jest.

    With it, a suite runs in virtual time and needs no Redis. It does not cover a globalSetup or
    globalTeardown, jest's setupFiles, node:test or mocha. The npm package bullmq-flowsim does.
    """
    from flowsim.node.suites.setup_file import uncovered_code, write_setup_file

    for warning in uncovered_code(Path()):
        complain(warning)
    allow, start = list(invocation.options["allow"]), invocation.options["start"]
    invocation.write(f"{write_setup_file(seed, allow, str(start) if start else None)}\n")


@command(only=[])
def schema(invocation: Invocation) -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from flowsim.scenario.schema import json_schema

    invocation.write(json.dumps(json_schema(), indent=2) + "\n")


def _stem(file: str) -> str:
    """The name that a run's output files begin with."""
    return "node" if file == NO_FILE else Path(file).stem.removesuffix(".flow")


def _check_outputs(files: list[str], csv: Path | None, save: Path | None, overwrite: bool) -> None:
    """Refuses, before anything runs, output files that exist or that two runs would share."""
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

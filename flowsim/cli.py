"""The `flowsim` command. Each command imports what it needs, so that `--help` is quick."""

import json
import signal
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import flowsim
from flowsim.errors import InputError

UNMET = 1
BAD_INPUT = 2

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
    seed: Annotated[int | None, typer.Option(help="Use this seed, not the file's.")] = None,
    engine: Annotated[
        str, typer.Option(help="Where the scripts run: memory, fakeredis, redis, or a Redis URL.")
    ] = "memory",
    bullmq: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Use the scripts in node_modules/bullmq.")
    ] = None,
    processor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="QUEUE=FILE.py:FUNCTION",
            help="Process a queue with a function from a file or a module. May be repeated.",
        ),
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the result's tables there.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace CSV files.")] = False,
    progress: Annotated[bool, typer.Option(help="Show the progress of a long run.")] = True,
) -> None:
    """Run scenarios and check their `expect`.

    Exits 0 if all is as expected, 1 if an expectation fails or a run would never end, and 2
    on bad input.
    """
    from flowsim.results.export import json_line
    from flowsim.results.text import printable

    try:
        if csv:
            _check_csv_names(files, csv, overwrite)
        with redirect_stdout(sys.stderr):
            processors = _import_processors(processor or [])
    except InputError as error:
        _complain(str(error))
        raise typer.Exit(BAD_INPUT) from None

    # Leave as on Ctrl-C, so that a server is cleared of this run's keys.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    for number, file in enumerate(files):
        try:
            # What a processor prints must not get into the JSON.
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                result = flowsim.run(
                    file,
                    seed=seed,
                    engine=engine,
                    bullmq=bullmq,
                    processors=processors,
                    progress=progress,
                )
            if as_json:
                typer.echo(json_line(result._record, {"file": printable(file)}))
            else:
                heading = "\n" * (number > 0) + f"{printable(file)}\n\n"
                _echo(heading + str(result))
            if csv:
                result.to_csv(csv, _stem(file), overwrite=overwrite)
        except InputError as error:
            named = str(error).startswith(str(Path(file)))
            notes = getattr(error, "__notes__", [])
            _complain(" ".join([str(error) if named else f"{file}: {error}", *notes]))
            status = BAD_INPUT
        except (AssertionError, ExceptionGroup) as error:
            _complain(f"{file}: an assertion in a processor failed.")
            sys.stderr.write(_users_traceback(error))
            status = max(status, UNMET)
        else:
            problems = [*result.unmet_expectations, *[result.stop_reason] * result._record.endless]
            if problems:
                status = max(status, UNMET)
            for problem in problems if as_json else ():
                _complain(f"{file}: {problem}")
    raise typer.Exit(status)


@app.command()
def schema() -> None:
    """Print the JSON Schema of scenario files, for editors."""
    from flowsim.scenario.model import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def _echo(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _complain(message: str) -> None:
    from flowsim.results.text import printable

    typer.echo(f"flowsim: {printable(message)}", err=True)


def _users_traceback(error: BaseException) -> str:
    own = str(Path(__file__).parent)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(own)]
    report.stack[:] = [frame for frame in report.stack if "simpy" not in Path(frame.filename).parts]
    return "".join(report.format())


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


def _import_processors(specs: list[str]) -> dict[str, Any]:
    from importlib import import_module

    from flowsim.validation import suggest

    processors = {}
    for spec in specs:
        queue, _, target = spec.partition("=")
        source, _, name = target.rpartition(":")
        if not (queue and source and name) or queue in processors:
            raise InputError(f"--processor {spec}: write QUEUE=FILE.py:FUNCTION, once a queue.")
        folder, module_name = Path.cwd(), source
        if source.endswith(".py"):
            if not Path(source).is_file():
                raise InputError(f"--processor {spec}: there is no file {source}. Check the path.")
            folder, module_name = Path(source).resolve().parent, Path(source).stem
        sys.path.insert(0, str(folder))  # as `python FILE` and `python -m MODULE` do
        try:
            module = import_module(module_name)
        except Exception as error:
            raise InputError(f"--processor {spec}: importing it raised {error!r}.") from None
        found = getattr(module, "__file__", None)
        if source.endswith(".py") and not (found and Path(found).samefile(source)):
            raise InputError(f"--processor {spec}: another module has that name. Rename the file.")
        if not callable(getattr(module, name, None)):
            functions = [key for key, value in vars(module).items() if callable(value)]
            raise InputError(f"--processor {spec}: no such function. {suggest(name, functions)}")
        processors[queue] = getattr(module, name)
    return processors

"""What every command shares: its options, its output and its exit status."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

import flowsim
from flowsim.cli.user_functions import import_function, import_processors
from flowsim.support.errors import APP_RAISED, InputError
from flowsim.support.markup import printable
from flowsim.support.passwords import file_path, is_url, without_passwords
from flowsim.support.signals import interrupt_on_stop_signals

if TYPE_CHECKING:
    from flowsim.results.result import Result
    from flowsim.scenario.running import Options, Source

UNMET = 1
BAD_INPUT = 2
INTERRUPTED = 130
SAVED = ".result.json"
NO_FILE = "--node"  # what a run of --node alone is called

File = Annotated[str, typer.Argument(metavar="FILE", help="A YAML or JSON scenario.")]
Runnable = Annotated[
    str | None,
    typer.Argument(
        metavar="FILE", help="A scenario, or an application as FILE.js or FILE.py:FUNCTION."
    ),
]
Seed = Annotated[int | None, typer.Option(help="Use this seed, not the file's.")]
Engine = Annotated[
    str, typer.Option(help="Where the scripts run: memory, fakeredis, redis, or a Redis URL.")
]
Bullmq = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Use the scripts in node_modules/bullmq.")
]
Processors = Annotated[
    list[str] | None,
    typer.Option(
        "--processor",
        metavar="QUEUE=FILE.py:FUNCTION",
        help="Process a queue with a function from a file or a module. May be repeated.",
    ),
]
App = Annotated[
    str | None,
    typer.Option(
        "--app",
        metavar="FILE.py:FUNCTION",
        help="Run the scenario with this application, or on the Simulation that it builds.",
    ),
]
Node = Annotated[
    list[str] | None,
    typer.Option(
        "--node",
        metavar="[NAME=]COMMAND",
        help="Run a Node application, with or without a scenario. May be repeated.",
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="HOST:PORT", help="Let your code use this real server. May be repeated."),
]
Check = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        help="A function of the result, which fails by returning false or by an assertion.",
    ),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Stop then, such as at 2h.")]
Progress = Annotated[bool, typer.Option(help="Show the progress of a long run.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


class Invocation:
    """One call of a command. Its parameters are the options of every command that runs."""

    def __init__(
        self,
        seed: Seed = None,
        engine: Engine = "memory",
        bullmq: Bullmq = None,
        processors: Processors = None,
        app: App = None,
        node: Node = None,
        allow: Allow = None,
        until: Until = None,
        progress: Progress = True,
    ) -> None:
        self.status = 0
        self.options: Options = {"seed": seed, "engine": engine, "bullmq": bullmq}
        self.options |= {"progress": progress, "node": [*(node or ())], "allow": allow or []}
        self.options["until"] = time_option(until)
        interrupt_on_stop_signals()  # so that a server is cleared of this run's keys
        with self.reporting(), redirect_stdout(sys.stderr):
            if bullmq:
                file_path(bullmq)
            self.options["processors"] = import_processors(processors or [])
            self.options["app"] = import_function(app, f"--app {app}") if app else None
        self.exit_if_failed()

    def file_or_command(self, file: str | None) -> str:
        """What to call the run. Without a file, --node says what to run."""
        if file is None and not self.options["node"]:
            complain("give a scenario, an application or --node. See --help.")
            raise typer.Exit(BAD_INPUT)
        return NO_FILE if file is None else file

    def run(self, file: str, *, is_for_a_program: bool = False) -> "Result":
        if file.endswith(SAVED):
            if given := self.run_options_given():
                raise InputError(
                    f"a saved result is not run again. Leave out {' and '.join(given)}."
                )
            return flowsim.load_result(file)
        source, options = self.source(file)
        # What a processor prints is not the command's output, but a Node application's is.
        passes_through = options["node"] and not is_for_a_program
        with redirect_stdout(sys.stdout if passes_through else sys.stderr):
            if app := options.get("app"):
                from flowsim.studies.builders import is_builder, run_on_model

                if is_builder(app):
                    return run_on_model(source, options)
            return flowsim.run(source, **options)

    def apply_check(self, file: str, result: "Result", check: str) -> None:
        from flowsim.search.trials import failed_check

        with redirect_stdout(sys.stderr):
            breach = failed_check(import_function(check, f"--check {check}"), result)
        if breach is not None:
            complain(f"{file}: {breach[1]}.")
            self.status = max(self.status, UNMET)

    def run_options_given(self) -> list[str]:
        options = self.options
        given = {
            "--seed": options["seed"] is not None,
            "--engine": options["engine"] != "memory",
            "--bullmq": options["bullmq"],
            "--processor": options["processors"],
            "--app": options["app"],
            "--node": options["node"],
            "--allow": options["allow"],
            "--until": options["until"] is not None,
        }
        return [option for option, is_given in given.items() if is_given]

    def source(self, file: str) -> tuple["Source", "Options"]:
        """FILE.js and FILE.py:FUNCTION are applications with no scenario."""
        from flowsim.scenario.running import with_script_attached

        if file == NO_FILE:
            return {}, self.options
        if file.endswith(".py"):
            raise InputError(f"name the application's function too, as in {file}:main.")
        if ".py:" not in file:
            return with_script_attached(file, self.options)
        if self.options["app"]:
            raise InputError("this is an application already. Leave out --app, or give a scenario.")
        with redirect_stdout(sys.stderr):
            return {}, {**self.options, "app": import_function(file, file)}

    def judge(self, file: str, result: "Result", *, aloud: bool) -> None:
        problems = [*result.unmet_expectations, *[result.stop_reason] * result.record.endless]
        for problem in problems:
            self.status = max(self.status, UNMET)
            if aloud:
                complain(f"{file}: {problem}")
        for failure in result.record.failed_exits:
            for line in f"{file}: {failure}".splitlines():
                complain(line)
            if not (result.scenario or {}).get("expect"):  # which would say what matters
                self.status = max(self.status, UNMET)

    @contextmanager
    def reporting(self, file: str = "") -> Iterator[None]:
        """Turn bad input and failed assertions into a message and a status, and go on."""
        try:
            yield
        except InputError as error:
            named = not file or is_url(file) or str(error).startswith(str(Path(file)))
            notes = getattr(error, "__notes__", [])
            for line in " ".join([str(error), *notes]).split("\n"):  # one for each mistake
                complain(line if named else f"{file}: {line}")
            self.status = BAD_INPUT
        except (AssertionError, ExceptionGroup) as error:
            complain(f"{file}: an assertion in your code failed.")
            sys.stderr.write(_users_traceback(error))
            self.status = max(self.status, UNMET)
        except Exception as error:
            if APP_RAISED not in getattr(error, "__notes__", ()):
                raise
            sys.stderr.write(_users_traceback(error))
            self.status = max(self.status, UNMET)

    def exit_if_failed(self) -> None:
        if self.status:
            self.exit()

    def exit(self) -> NoReturn:
        raise typer.Exit(self.status)


def with_invocation(
    command: Callable[..., None], without: Container[str] = ()
) -> Callable[..., None]:
    """Give a command Invocation's options, and pass it the Invocation that they make."""
    every = inspect.signature(Invocation).parameters
    shared = {name: option for name, option in every.items() if name not in without}
    _invocation, *own = inspect.signature(command).parameters.values()

    def call(**given: Any) -> None:
        command(Invocation(**{name: given.pop(name) for name in shared}), **given)

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    parameters = [*own, *shared.values()]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return call


def time_option(text: str | None) -> Any:
    """A bare number is milliseconds, as it is in a file."""
    return float(text) if text and re.fullmatch(r"\d+(\.\d+)?", text) else text


def echo(text: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(without_passwords(str(text)).encode(encoding, "backslashreplace").decode(encoding))


def complain(message: str) -> None:
    typer.echo(f"flowsim: {printable(without_passwords(message))}", err=True)


def _users_traceback(error: BaseException) -> str:
    own = str(Path(flowsim.__file__).parent)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(own)
        and not {"simpy", "contextlib.py"} & set(Path(frame.filename).parts)
    ]
    return without_passwords("".join(report.format()))

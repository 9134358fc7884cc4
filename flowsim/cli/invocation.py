"""What every command shares: its options, its output and its exit status."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flowsim
from flowsim.cli import root
from flowsim.cli.user_functions import import_for_a_run, import_processors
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
NO_FILE = "--node"  # takes the place of the file's name when only --node is given

Command = Callable[..., None]

File = Annotated[str, typer.Argument(metavar="FILE", help="A YAML or JSON scenario.")]
Runnable = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A scenario, or an application as FILE.js or FILE.py:FUNCTION.",
        show_default=False,
    ),
]
Check = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        help="A function of the result, which fails by returning false or by an assertion.",
    ),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


class Invocation:
    """One call of a command. Its parameters are the options that commands share."""

    def __init__(
        self,
        seed: Annotated[int | None, typer.Option(help="Use this seed, not the file's.")] = None,
        engine: Annotated[
            str,
            typer.Option(help="Where the scripts run: memory, fakeredis, redis, or a Redis URL."),
        ] = "memory",
        bullmq: Annotated[
            Path | None,
            typer.Option(metavar="PATH", help="Use the scripts in node_modules/bullmq."),
        ] = None,
        processors: Annotated[
            list[str] | None,
            typer.Option(
                "--processor",
                metavar="QUEUE=FILE.py:FUNCTION",
                help="Process a queue with a function from a file or a module. May be repeated.",
            ),
        ] = None,
        app: Annotated[
            str | None,
            typer.Option(
                metavar="FILE.py:FUNCTION",
                help="Run the scenario with this application, or on the Simulation that it builds.",
            ),
        ] = None,
        node: Annotated[
            list[str] | None,
            typer.Option(
                metavar="[NAME=]COMMAND",
                help="Run a Node application, with or without a scenario. May be repeated.",
            ),
        ] = None,
        allow: Annotated[
            list[str] | None,
            typer.Option(
                metavar="HOST[:PORT]",
                help="Let your code use this real server. HOST alone, or HOST:*, means any port."
                " May be repeated.",
            ),
        ] = None,
        start: Annotated[
            str | None,
            typer.Option(
                metavar="DATE",
                help="Start the clock at this ISO date or time. By default it starts now if a"
                " server is allowed, or else at the last midnight UTC for an application, or else"
                " on 2010-01-01.",
            ),
        ] = None,
        until: Annotated[
            str | None, typer.Option(metavar="TIME", help="Stop then, such as at 2h.")
        ] = None,
        progress: Annotated[bool, typer.Option(help="Show the progress of a long run.")] = True,
    ) -> None:
        self.status = 0
        self._stdout = sys.stdout
        self.options: Options = {
            "seed": seed,
            "engine": engine,
            "bullmq": bullmq,
            "progress": progress,
            "node": [*(node or ())],
            "allow": allow or [],
            "start": start,
            "until": time_option(until),
        }
        with self.reporting():
            if bullmq:
                file_path(bullmq)
            if start is not None:
                from flowsim.support.validation import validate
                from flowsim.timing.start import Start

                validate(Start, start, "--start")
            allow = allow or []
            self.options["processors"] = import_processors(processors or [], allow)
            self.options["app"] = import_for_a_run(app, f"--app {app}", allow) if app else None
        self.exit_if_failed()

    def run(self, file: str, *, shows_node_output: bool = True) -> "Result":
        """Runs a scenario or an application, or reads a saved result."""
        if file.endswith(SAVED):
            if given := self.run_options_given():
                raise InputError(
                    f"a saved result is not run again. Leave out {' and '.join(given)}."
                )
            return flowsim.load_result(file)
        source, options = self.source(file)
        # What a processor prints is not the command's output, but what a Node application does is.
        with redirect_stdout(self._stdout if options["node"] and shows_node_output else sys.stderr):
            if app := options.get("app"):
                from flowsim.studies.builders import is_builder, run_on_model

                if is_builder(app):
                    return run_on_model(source, options)
            return flowsim.run(source, **options)

    def run_options_given(self) -> list[str]:
        """The options that were given and that make sense only if something is run."""
        options = self.options
        given = {
            "--seed": options["seed"] is not None,
            "--engine": options["engine"] != "memory",
            "--bullmq": options["bullmq"],
            "--processor": options["processors"],
            "--app": options["app"],
            "--node": options["node"],
            "--allow": options["allow"],
            "--start": options["start"],
            "--until": options["until"] is not None,
        }
        return [option for option, is_given in given.items() if is_given]

    def source(self, file: str) -> tuple["Source", "Options"]:
        """The scenario and options for a file. An application gets an empty scenario."""
        from flowsim.scenario.running import with_script_attached

        if file == NO_FILE:
            if not self.options["node"]:
                complain("give a scenario, an application or --node. See --help.")
                raise typer.Exit(BAD_INPUT)
            return {}, self.options
        if file.endswith(".py"):
            raise InputError(f"name the application's function too, as in {file}:main.")
        if ".py:" not in file:
            return with_script_attached(file, self.options)
        if self.options["app"]:
            raise InputError("this is an application already. Leave out --app, or give a scenario.")
        return {}, {**self.options, "app": import_for_a_run(file, file, self.options["allow"])}

    def judge(self, file: str, result: "Result", *, aloud: bool = True) -> None:
        """Sets the exit status for a result, and says what went wrong."""
        problems = list(result.unmet_expectations)
        if result.record.endless:
            problems.append(str(result.stop_reason))
        for problem in problems:
            self.fail()
            if aloud:
                complain(f"{file}: {problem}")
        for failure in result.record.failed_exits:
            for line in f"{file}: {failure}".splitlines():
                complain(line)
            # A scenario with `expect` may mean a process to die, so `expect` alone decides then.
            if not (result.scenario or {}).get("expect"):
                self.fail()

    def fail(self) -> None:
        self.status = max(self.status, UNMET)

    def echo(self, text: object) -> None:
        """Prints for a person: without passwords, and in the terminal's encoding."""
        encoding = self._stdout.encoding or "utf-8"
        encoded = without_passwords(str(text)).encode(encoding, "backslashreplace")
        self.write(encoded.decode(encoding) + "\n")

    def write(self, output: str | bytes) -> None:
        """Prints for a program, with nothing changed."""
        with redirect_stdout(self._stdout):
            typer.echo(output, nl=False)

    @contextmanager
    def reporting(self, file: str = "") -> Iterator[None]:
        """Turns bad input and failed assertions into a message and a status, and goes on.

        What users' code prints meanwhile goes to standard error, apart from the command's output.
        """
        try:
            with redirect_stdout(sys.stderr):
                yield
        except InputError as error:
            # A URL is never put before the message, since it may hold a password.
            has_no_name = not file or "://" in file or is_url(file)
            is_named = str(error).startswith(str(Path(file)))
            notes = getattr(error, "__notes__", [])
            for line in " ".join([str(error), *notes]).split("\n"):  # one for each mistake
                complain(line if has_no_name or is_named else f"{file}: {line}")
            self.status = BAD_INPUT
        except Exception as error:
            if isinstance(error, AssertionError | ExceptionGroup):
                complain(f"{file}: an assertion in your code failed.")
            elif APP_RAISED not in getattr(error, "__notes__", ()):
                raise
            sys.stderr.write(_users_traceback(error))
            self.fail()

    def exit_if_failed(self) -> None:
        if self.status:
            raise typer.Exit(self.status)


def command(
    *, only: Container[str] | None = None, without: Container[str] = ()
) -> Callable[[Command], Command]:
    """Registers a command, with the shared options or some of them.

    The function's first argument is the Invocation. It is called inside `reporting`, and the
    process then exits with the Invocation's status.
    """
    shared = {
        name: option
        for name, option in inspect.signature(Invocation).parameters.items()
        if (only is None or name in only) and name not in without
    }

    def register(function: Command) -> Command:
        def call(**given: Any) -> None:
            interrupt_on_stop_signals()  # so that a server is cleared of this run's keys
            invocation = Invocation(**{name: given.pop(name) for name in shared})
            with invocation.reporting(given.get("file", "")):
                function(invocation, **given)
            invocation.exit_if_failed()

        # Typer reads a command's options from its signature.
        _invocation, *own = inspect.signature(function).parameters.values()
        parameters = [*own, *shared.values()]
        call.__name__, call.__doc__ = function.__name__, function.__doc__
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        vars(call)["__signature__"] = inspect.Signature(parameters)
        return root.app.command()(call)

    return register


def time_option(text: str | None) -> Any:
    """The value of an option that is a time. A bare number is milliseconds, as in a file."""
    return float(text) if text and re.fullmatch(r"\d+(\.\d+)?", text) else text


def complain(message: str) -> None:
    typer.echo(f"flowsim: {printable(without_passwords(message))}", err=True)


def _users_traceback(error: BaseException) -> str:
    """The error's traceback without the frames of flowsim and SimPy."""
    own = str(Path(flowsim.__file__).parent)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not frame.filename.startswith(own)
        and not {"simpy", "contextlib.py"} & set(Path(frame.filename).parts)
    ]
    return without_passwords("".join(report.format()))

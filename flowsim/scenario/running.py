"""Runs a scenario from a file or a dict."""

import inspect
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from flowsim.client.codec import Json
from flowsim.client.scripts import node_scripts
from flowsim.hosts.model.processors import Processor
from flowsim.hosts.world import World
from flowsim.node.commands import is_script, script_command
from flowsim.patching.allowed import Allowed
from flowsim.results.result import Result, attach_result
from flowsim.scenario.checks import FIXED_START, Attached, check_scenario
from flowsim.scenario.files import parse, read_text
from flowsim.scenario.staging import stage
from flowsim.scenario.yaml_reader import lines_of
from flowsim.simulation.redis_faults import RedisFaults
from flowsim.simulation.simulation import App, Node, Simulation
from flowsim.simulation.snapshot import result_of
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.passwords import file_path
from flowsim.support.times import Time, milliseconds, start_text
from flowsim.support.validation import BadValue, suggest, validate
from flowsim.timing.start import DEFAULT_START, Start, default_start

Source = str | os.PathLike[str] | Mapping[str, Any]

_MOST_CHARACTERS_TO_SEARCH = 5_000_000


class Options(TypedDict, total=False):
    """How to run a scenario. All but `processors` and `until` are as for Simulation."""

    seed: int | None
    engine: str
    bullmq: str | Path | None
    progress: bool
    # Python functions for the workers of some queues, by queue name.
    processors: Mapping[str, Processor] | None
    app: App | None
    node: Node | None
    until: Time | None  # in place of the scenario's
    allow: list[str] | tuple[str, ...]
    start: Start | None  # in place of the scenario's


def run(scenario: Source, **options: Unpack[Options]) -> Result:
    """Run a scenario to its end, or to its `until`, and compare it with its `expect`.

    The options are `seed`, `start`, `until`, `engine`, `bullmq`, `progress`, `processors`, `app`,
    `node` and `allow`. A JavaScript file in place of the scenario is run as a Node application.
    """
    scenario, options = with_script_attached(scenario, options)
    with collecting_rarely():
        valid = read_scenario(scenario, options)
        simulation = staged(valid, options)
        result = finished(simulation, valid, _replay(scenario, options, valid, simulation))
    check_points_reached(simulation.world)
    return result


def check_points_reached(world: World) -> None:
    """Refuses a run that never reached a fault's `when.code`, since its result proves nothing."""
    for code in world.triggers.unreached.values():
        raise InputError(
            f"the run never reached the point of this fault, so it shows nothing: {code!r}. If the"
            " code there has changed, search again."
        )


def _replay(source: Source, options: Options, scenario: Json, simulation: Simulation) -> str:
    """The command that repeats a run of a file. There is none if the user's code is attached."""
    if not isinstance(source, str | os.PathLike) or attached(options).has_code:
        return ""
    words = ["flowsim", "run", os.fspath(source), "--seed", str(simulation.world.seed)]
    if (start := start_text(simulation.world.clock.epoch)) != FIXED_START or options.get("start"):
        words += ["--start", start]
    if options.get("until") is not None:
        words += ["--until", str(scenario["until"])]
    if options.get("bullmq"):
        words += ["--bullmq", str(options["bullmq"])]
    return shlex.join(words)


def run_app(main: App, scenario: Source | None = None, **options: Unpack[Options]) -> Result:
    """Await `main()` in virtual time, with the official `bullmq` client on a simulated Redis.

    A scenario adds faults and expectations. If `main` has a parameter named `simulation`, it gets
    the Simulation.
    """
    if inspect.iscoroutine(main):
        main.close()
        raise InputError("give the function, as in run_app(main), and not run_app(main()).")
    with_app: Options = {**options, "app": main}
    return run({} if scenario is None else scenario, **with_app)


def finished(simulation: Simulation, scenario: Json, replay: str = "") -> Result:
    """Runs a staged scenario to its end, closes the simulation and returns the result."""
    simulation.world.service(RedisFaults).keep_no_needless_writes()
    with simulation, collecting_rarely():
        try:
            if "until" in scenario:
                simulation.run_until(scenario["until"])
            else:
                simulation.world.advance()
        except AssertionError as error:
            attach_result(error, simulation.result())
            raise
        return result_of(simulation.world, scenario, replay)


def load(scenario: Source, **options: Unpack[Options]) -> Simulation:
    """A scenario as a Simulation at time 0, to step through. `until` and `expect` are unused."""
    scenario, options = with_script_attached(scenario, options)
    with collecting_rarely():
        return staged(read_scenario(scenario, options), options)


def with_script_attached(source: Source, options: Options) -> tuple[Source, Options]:
    """Turns a JavaScript file into an empty scenario, with the file as one more Node command."""
    if not isinstance(source, str | os.PathLike) or not is_script(source):
        return source, options
    others = options.get("node") or ()
    others = [others] if isinstance(others, str | Path) else others
    return {}, {**options, "node": [script_command(source), *others]}


def check_option_names(options: Options) -> None:
    for name in options:
        if name not in Options.__annotations__:
            raise InputError(f"unknown option {name!r}. {suggest(name, Options.__annotations__)}")


def staged(scenario: Json, options: Options) -> Simulation:
    """A new Simulation of a checked scenario, at time 0."""
    check_option_names(options)
    settings: Json = {
        key: scenario[key] for key in ("seed", "start", "latency", "patience") if key in scenario
    }
    settings |= {name: value for name, value in options.items() if value is not None}
    processors = settings.pop("processors", {})
    settings.pop("until", None)
    simulation = Simulation(**settings)
    stage(simulation, scenario, processors)
    return simulation


def attached(options: Options) -> Attached:
    has_app = options.get("app") is not None or bool(options.get("node"))
    package = options.get("bullmq")
    is_played = isinstance(package, str | Path) and bool(node_scripts(Path(package)).played_by)
    start = validate(Start | None, options.get("start"), "start")
    allow = validate(Sequence[Allowed], options.get("allow") or (), "allow")
    queues = list(options.get("processors") or ())
    default = DEFAULT_START.get() or default_start(has_app, allow)
    return Attached(queues, has_app, is_played, start, default)


def read_scenario(source: Source, options: Options | None = None) -> Json:
    """Reads and checks a scenario. The options `start` and `until` replace its own."""
    options = options or {}
    scenario = _checked(source, attached(options))
    if (until := options.get("until")) is not None:
        scenario["until"] = milliseconds(validate(Time, until, "until"))
    return scenario


def _checked(source: Source, code: Attached) -> Json:
    if not isinstance(source, str | os.PathLike):
        plain = dict(source) if isinstance(source, Mapping) else source
        return check_scenario(plain, code)
    path = file_path(source)
    if is_script(path):
        raise InputError(f"{path} is a Node application. Give a scenario, and this as `node`.")
    try:
        text = read_text(path)
        return check_scenario(parse(text, path), code)
    except BadValue as invalid:
        raise InputError(_with_lines(path, text, invalid.mistakes)) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _with_lines(path: Path, text: str, mistakes: list[BadValue]) -> str:
    """One line for each mistake, in the order of the file."""
    lines = lines_of(text[:_MOST_CHARACTERS_TO_SEARCH], [each.place for each in mistakes])
    located = sorted(zip(lines, mistakes, strict=True), key=lambda pair: pair[0] or 0)
    return "\n".join(f"{path}: {f'line {line}: ' if line else ''}{each}" for line, each in located)

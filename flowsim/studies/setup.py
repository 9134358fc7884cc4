"""What all runs of a study share: its options and the user's code."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from flowsim.hosts.model.worker import follow_behaviors
from flowsim.results.result import Result
from flowsim.scenario.checks import check_scenario
from flowsim.scenario.running import (
    Options,
    Source,
    attached,
    check_option_names,
    finished,
    read_scenario,
    staged,
)
from flowsim.scenario.staging import stage
from flowsim.simulation.simulation import Simulation
from flowsim.studies.isolation.user_code import UserCode
from flowsim.studies.parallel import COST_OF_A_RUN
from flowsim.support.errors import InputError
from flowsim.support.flat import Json
from flowsim.support.times import start_text
from flowsim.support.validation import brief
from flowsim.timing.chance import DEFAULT_SEED
from flowsim.timing.start import DEFAULT_START, STUDY_PRESENT, real_present

# A function of a study's parameters that returns a scenario, a Simulation or a Result.
Builder = Callable[..., Mapping[str, Any] | Simulation | Result]

# One job of an application takes as long to simulate as this many jobs of a scenario.
_COST_OF_AN_APPLICATION = 40


def read_for_study(source: Source, options: Options, builder: Any = None) -> Json:
    """Reads and checks a scenario, and writes into it the seed that the options give."""
    # A builder brings jobs of its own, so the scenario is checked as if beside an application.
    scenario = read_scenario(source, {**options, "app": builder} if builder else options)
    if (seed := options.get("seed")) is not None:
        scenario["seed"] = seed
    return scenario


def backoff_strategies(scenario: Json) -> dict[tuple[str, int, str], Any]:
    """The functions in a scenario's workers, by the position and queue of their entries."""
    return {
        ("backoff", index, entry["queueName"]): strategy
        for index, entry in enumerate(scenario["workers"])
        if (strategy := entry.get("opts", {}).get("settings", {}).get("backoffStrategy"))
    }


class Setup:
    """Makes the runs of a study. Call its methods, and the check, inside `with setup.fresh():`."""

    def __init__(
        self,
        options: Options,
        scenario: Json | None = None,
        check: Callable[..., object] | None = None,
        builder: Builder | None = None,
    ) -> None:
        check_option_names(options)
        # These are read once, so that all runs have the same default start, in any process.
        self._present, self._default_start = real_present(), DEFAULT_START.get()
        with self._starting():
            # A scenario has the given start in it already, and a sweep may vary it there.
            self.attached = attached(options if scenario is None else {**options, "start": None})
        processors = options.get("processors") or {}
        functions: dict[Any, Any] = {"app": options.get("app"), "check": check, "builder": builder}
        functions = {role: each for role, each in functions.items() if each is not None}
        functions |= {("processor", queue): processors[queue] for queue in processors}
        functions |= backoff_strategies(scenario) if scenario else {}
        self._code = UserCode(functions)
        self.code_id = object() if functions else None  # tells this study's code from any other's
        self._options: Options = {**options, "seed": None, "start": None}

    @property
    def check(self) -> Callable[..., object] | None:
        return self._code.functions.get("check")

    @property
    def has_code(self) -> bool:
        return bool(self._code.functions)

    @property
    def shared_objects(self) -> list[str]:
        return self._code.shared_objects

    def fresh(self) -> AbstractContextManager[None]:
        """Surrounds one run, so that the user's code is in the state that the study began with."""
        return self._code.fresh()

    def weigh(self, jobs: int) -> int:
        """The work of a run that has this many jobs, counted in jobs of a scenario."""
        return _COST_OF_AN_APPLICATION * (jobs + COST_OF_A_RUN) if self.attached.has_app else jobs

    def stage(
        self, scenario: Json, engine: str | None = None, progress: bool = False
    ) -> Simulation:
        """A Simulation of a checked scenario, at time 0.

        If the study has a builder, the scenario is added to the Simulation that it builds.
        """
        functions = self._code.functions
        if "builder" not in functions:
            return self._staged(scenario, engine, progress)
        built = self.build({}, scenario.get("seed", 0), scenario.get("start"))
        if not isinstance(built, Simulation):
            raise InputError(f"the function should return a Simulation here; got {brief(built)}.")
        if scenario["behaviors"]:
            follow_behaviors(built.world)
        stage(built, scenario, {})
        return built

    def run(self, scenario: Json) -> Result:
        return finished(self.stage(scenario), scenario)

    def check_can_stage(self, scenario: Json, engine: str | None = None) -> None:
        """Reports a bad engine or processor at once, and once, before any run is made."""
        with self.fresh():
            self.stage({**scenario, "flows": []}, engine).close()

    def build(
        self, choice: Mapping[str, Any], seed: int, start: str | None = None
    ) -> Json | Simulation | Result:
        """Calls the builder with these parameters. A scenario that it returns is checked."""
        builder, start = self._code.functions["builder"], start or self.attached.start
        with _seeded(seed), self._starting(start):
            built = _call(builder, choice, seed)
        if isinstance(built, Mapping):
            return {**check_scenario(dict(built), self.attached), "seed": seed}
        if not isinstance(built, Simulation | Result):
            raise InputError(
                f"the function returned {brief(built)}. Return a Simulation or a scenario."
            )
        has_options = self._options.get("bullmq") or self._options.get("allow")
        if self.attached.has_code or self._engine != "memory" or has_options:
            raise InputError(
                "the function builds its own Simulation, so give it the engine, scripts,"
                " processors, application or `allow` there, and leave them out of the study."
            )
        used = built.seed if isinstance(built, Result) else built.world.seed
        if used != seed and not _takes_seed(builder):
            raise InputError(
                f"the function fixes the seed at {used}, so all runs would be alike. Give it a"
                " parameter `seed`, and pass that to Simulation."
            )
        epoch = built.record.start if isinstance(built, Result) else built.world.clock.epoch
        if start and start != start_text(epoch):
            raise InputError(
                f"the function fixes the start at {start_text(epoch)}, so it cannot be {start}."
                " Leave out one of the two."
            )
        return built

    def run_built(
        self,
        choice: Mapping[str, Any],
        seed: int,
        watch: Callable[[Simulation], object] = lambda simulation: None,
    ) -> Result:
        """Run whatever the builder gives to its end. `watch` gets the Simulation first."""
        built = self.build(choice, seed)
        if isinstance(built, Result):
            return built
        if isinstance(built, Simulation):
            simulation = built
            scenario = {"seed": seed, "flows": [], "workers": [], "behaviors": [], "actions": []}
        else:
            simulation, scenario = self._staged(built, None, False), built
        watch(simulation)
        return finished(simulation, scenario)

    @contextmanager
    def _starting(self, start: str | None = None) -> Iterator[None]:
        """Gives this start, or else the study's default, to a Simulation that is given none."""
        default = start or self._default_start
        with _set_to(DEFAULT_START, default), _set_to(STUDY_PRESENT, self._present):
            yield

    @property
    def _engine(self) -> str:
        return self._options.get("engine", "memory")

    def _staged(self, scenario: Json, engine: str | None, progress: bool) -> Simulation:
        functions = self._code.functions
        processors, workers = {}, list(scenario["workers"])
        for role, function in functions.items():
            match role:
                case "processor", queue:
                    processors[queue] = function
                # In a worker process the scenario has its own copy of the function, which `fresh`
                # does not reset. So it is replaced with the one that `fresh` knows.
                case "backoff", index, _ if role in backoff_strategies(scenario):
                    opts = workers[index]["opts"]
                    settings = {**opts["settings"], "backoffStrategy": function}
                    workers[index] = {**workers[index], "opts": {**opts, "settings": settings}}
        options: Options = {
            **self._options,
            "processors": processors,
            "app": functions.get("app"),
            "progress": progress,
            "engine": engine or self._engine,
        }
        with self._starting():
            return staged({**scenario, "workers": workers}, options)


def _takes_seed(builder: Builder) -> bool:
    return "seed" in inspect.signature(builder).parameters


def _call(builder: Builder, choice: Mapping[str, Any], seed: int) -> Any:
    """Calls the builder with the study's parameters, and with `seed` if it has that parameter."""
    if inspect.iscoroutinefunction(builder):
        raise InputError(
            "this function is async, so it is an application. Give a scenario, and the function"
            " as `app`."
        )
    signature = inspect.signature(builder)
    arguments = {**choice, "seed": seed} if _takes_seed(builder) else choice
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"the function is called with {', '.join(arguments) or 'no arguments'}, but: {error}."
            " Give it a parameter for each."
        ) from None
    return builder(**arguments)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Makes `Simulation()` and the `random` module follow the run's seed."""
    state = random.getstate()
    random.seed(f"builder {seed}")
    try:
        with _set_to(DEFAULT_SEED, seed):
            yield
    finally:
        random.setstate(state)


@contextmanager
def _set_to(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

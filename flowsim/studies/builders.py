"""A function that builds a Simulation may stand where an application's `main` does."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from flowsim.results.result import Result
from flowsim.scenario.running import Options, Source, finished, read_scenario
from flowsim.simulation.simulation import Simulation
from flowsim.studies.setup import Setup


def is_builder(function: Callable[..., Any]) -> bool:
    """An application may be a plain function that gives a coroutine, so only a call can tell.

    The call is made inside a run, where it can reach nothing real.
    """
    parameters = inspect.signature(function).parameters
    if inspect.iscoroutinefunction(function) or "simulation" in parameters:
        return False
    given: list[object] = []
    with Setup({}, builder=function).fresh(), Simulation(progress=False) as simulation:
        arguments = {"seed": 0} if "seed" in parameters else {}
        simulation.at(0, lambda: given.append(function(**arguments)))
        with suppress(Exception):  # the first real run reports it
            simulation.run()
        for value in given:
            if isinstance(value, Simulation) or inspect.iscoroutine(value):
                value.close()
    return any(isinstance(value, Simulation | Result | Mapping) for value in given)


def run_on_model(source: Source, options: Options) -> Result:
    """Put a scenario's faults on the Simulation that the option `app` builds."""
    scenario, builder = read_scenario(source, options), options["app"]
    if (seed := options.get("seed")) is not None:
        scenario["seed"] = seed
    setup = Setup({**options, "app": None}, builder=builder)  # type: ignore[arg-type]
    return finished(setup.stage(scenario), scenario)

"""Lets a function that builds a Simulation stand where an application's `main` may."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from flowsim.results.result import Result
from flowsim.scenario.running import Options, Source
from flowsim.studies.setup import Setup, read_for_study


def is_builder(function: Callable[..., Any]) -> bool:
    """Whether a function builds a Simulation, judged without calling it.

    It does if it is not async, and it requires a `seed`, which no application is given, or names
    Simulation in its return type or its body. Any other function is an application. That is the
    safe mistake, since an application runs where it can reach nothing real.
    """
    signature = inspect.signature(function)
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner)
    if is_async or "simulation" in signature.parameters:
        return False
    seed = signature.parameters.get("seed")
    if seed is not None and seed.default is seed.empty:
        return True
    names = inner.__code__.co_names if inspect.isfunction(inner) else ()
    return "Simulation" in names or "Simulation" in str(signature.return_annotation)


def run_on_model(source: Source, options: Options) -> Result:
    """Runs a scenario on top of the Simulation that the option `app` builds."""
    builder: Any = options["app"]
    options = {**options, "app": None}
    return Setup(options, builder=builder).run(read_for_study(source, options, builder))

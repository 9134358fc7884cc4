"""Runs every combination of some parameters, over the same seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, Unpack

import numpy as np

from flowsim.client.codec import Json
from flowsim.client.options import PositiveCount
from flowsim.errors import InputError
from flowsim.flat import flatten, unflatten
from flowsim.scenario.checks import check_scenario
from flowsim.scenario.copies import count_jobs
from flowsim.scenario.running import Options, Source, read_scenario
from flowsim.studies.parallel import Setup, run_all
from flowsim.studies.sweeps.measures import run_and_measure
from flowsim.studies.sweeps.parameters import set_parameter
from flowsim.studies.sweeps.tables import METRICS, Sweep, Variant
from flowsim.validation import brief, validate

MAX_RUNS = 1_000_000


def sweep(
    scenario: Source | Callable[..., Mapping[str, Any]],
    vary: Mapping[str, Iterable[Any]] | None = None,
    *,
    seeds: int = 20,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Run each combination of the values in `vary` with `seeds` seeds, counted from `seed`.

    Parameters are width, depth, workers, concurrency, limiter, failure_rate, policy, or a path
    into the scenario. If `scenario` is a function, it gets them as keywords and returns a scenario.
    """
    seeds = validate(PositiveCount, seeds, "seeds")
    ranges = {name: _values(name, values) for name, values in (vary or {}).items()}
    if seeds * prod(map(len, ranges.values())) > MAX_RUNS:
        raise InputError(
            f"that makes over {MAX_RUNS:,} runs, the limit. Use fewer values or seeds."
        )
    setup = Setup(options)
    build = scenario if callable(scenario) else partial(varied, read_scenario(scenario, options))
    choices = [dict(zip(ranges, values, strict=True)) for values in product(*ranges.values())]
    return run_variants(build, choices, setup, seeds, processes, options)


def varied(scenario: Json, /, **choice: Any) -> Json:
    changed = unflatten(flatten(scenario))
    changed.pop("expect", None)  # it may name jobs that a variant lacks
    # A failure rate goes last, since the children that fail are those that others choose.
    for name in sorted(choice, key=lambda name: name.startswith("failure_rate")):
        set_parameter(changed, name, choice[name])
    return changed


def run_variants(
    build: Callable[..., Any],
    choices: Sequence[Json],
    setup: Setup,
    seeds: int,
    processes: int | None,
    options: Options,
) -> Sweep:
    scenarios = []
    for choice in choices:
        try:
            scenarios.append(check_scenario(build(**choice), setup.attached))
        except InputError as error:
            named = ", ".join(f"{name}={brief(value)}" for name, value in choice.items())
            raise InputError(f"with {named}: {error}" if named else str(error)) from None
    first = options.get("seed")
    first = scenarios[0].get("seed", 0) if first is None else validate(int, first, "seed")
    with setup.stage({**scenarios[0], "flows": []})[0]:
        pass  # a bad engine or processor is one error, and not one for each run
    runs = list(product(map(flatten, scenarios), range(first, first + seeds)))
    size = sum(count_jobs(each["flows"]) for each in scenarios) // len(scenarios)
    label = "sweep" if options.get("progress", True) else None
    batch = run_all(partial(run_and_measure, setup), runs, setup.weigh(size), processes, label)
    variants = [Variant(choice, {}, {}) for choice in choices]
    for number, measures in batch.results.items():
        variants[number // seeds].runs[runs[number][1]] = measures
    for number, problem in batch.errors.items():
        variants[number // seeds].errors[runs[number][1]] = problem
    return Sweep(variants, batch.stopped_by)


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    if name in (*METRICS, "runs", "seed", "outcome", "error"):
        remedy = "Use `seeds` and `seed`." if name == "seed" else "Give it another name."
        raise InputError(f"{name!r} is a column of the answer, so it cannot be varied. {remedy}")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"vary[{name!r}]: got {brief(values)}; give a list of values.")
    if not (plain := [each.item() if isinstance(each, np.generic) else each for each in values]):
        raise InputError(f"vary[{name!r}] is empty. Give at least one value.")
    return plain

"""Runs every combination of some parameters, over the same seeds."""

from collections.abc import Iterable, Mapping
from itertools import product
from math import prod
from typing import Any, Unpack

import numpy as np

from flowsim.client.options import PositiveCount
from flowsim.scenario.running import Options, Source
from flowsim.studies.setup import Builder, read_for_study
from flowsim.studies.sweeps.runs import VariantRunner
from flowsim.studies.sweeps.tables import METRICS, Sweep
from flowsim.support.errors import InputError
from flowsim.support.times import Time
from flowsim.support.validation import brief, validate

MAX_RUNS = 1_000_000


def sweep(
    scenario: Source | Builder,
    vary: Mapping[str, Iterable[Any]] | None = None,
    *,
    seeds: int = 20,
    warmup: Time = 0,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Run each combination of the values in `vary` with `seeds` seeds, counted from `seed`.

    Parameters are load, width, depth, workers, concurrency, limiter, failure_rate, policy, or a
    path into the scenario. If `scenario` is a function, it gets the parameters as keywords and
    returns a scenario or a Simulation. The figures leave out the first `warmup` of each run.
    """
    seeds = validate(PositiveCount, seeds, "seeds")
    ranges = {name: _values(name, values) for name, values in (vary or {}).items()}
    if seeds * prod(map(len, ranges.values())) > MAX_RUNS:
        raise InputError(
            f"that makes over {MAX_RUNS:,} runs, the limit. Use fewer values or seeds."
        )
    choices = [dict(zip(ranges, values, strict=True)) for values in product(*ranges.values())]
    source = scenario if callable(scenario) else read_for_study(scenario, options)
    runner = VariantRunner(source, choices[0], seeds, warmup, processes, options)
    variants, stopped_by = runner.run(choices)
    return Sweep(variants, stopped_by, list(runner.caveats))


def _values(name: str, values: Iterable[Any]) -> list[Any]:
    if name in (*METRICS, "runs", "seed", "outcome", "error"):
        remedy = "Use `seeds` and `seed`." if name == "seed" else "Give it another name."
        raise InputError(f"{name!r} is a column of the answer, so it cannot be varied. {remedy}")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"vary[{name!r}]: got {brief(values)}; give a list of values.")
    if not (plain := [each.item() if isinstance(each, np.generic) else each for each in values]):
        raise InputError(f"vary[{name!r}] is empty. Give at least one value.")
    return plain

"""Runs the variants of a sweep or of a search for capacity, each with the same seeds."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from flowsim.client.options import PositiveCount
from flowsim.errors import InputError
from flowsim.flat import Json, flatten, unflatten
from flowsim.results.result import Result
from flowsim.scenario.checks import check_scenario
from flowsim.scenario.copies import count_jobs
from flowsim.scenario.running import Options, finished
from flowsim.simulation.simulation import Simulation
from flowsim.studies.parallel import run_all
from flowsim.studies.setup import Builder, Setup
from flowsim.studies.sweeps.estimates import Variant
from flowsim.studies.sweeps.measures import Measures, measure
from flowsim.times import Time
from flowsim.validation import brief, validate

# The keys of a scenario that leave something to chance.
_RANDOM_KEYS = frozenset(["distribution", "failRate", "shuffle", "arrivals", "load"])
_JOBS_ASSUMED_IN_A_MODEL = 100


class Runner:
    """`make` takes a variant's parameters, and returns a scenario, a Simulation or a Result."""

    def __init__(
        self, make: Builder, seeds: int, warmup: Time, processes: int | None, options: Options
    ) -> None:
        self._make = make
        self._seeds: int = validate(PositiveCount, seeds, "seeds")
        self._warmup: int = validate(Time, warmup, "warmup")
        self._processes = processes
        self._options = options
        self._first_seed: int | None = validate(int | None, options.get("seed"), "seed")
        self._is_built = False  # `make` is called for each run, and not once for each variant
        self.setup = Setup(options)

    def try_function(self, choice: Json) -> None:
        """Call a user's function once, to learn what it returns and to report its errors once."""
        setup = Setup(self._options, builder=self._make)
        with setup.fresh():
            built = _naming(choice, partial(setup.build, choice, self._first_seed or 0))
            if isinstance(built, Simulation):
                built.close()
        seed = inspect.signature(self._make).parameters.get("seed")
        if not isinstance(built, Mapping) or (seed and seed.default is seed.empty):
            self.setup, self._is_built = setup, True

    def replay(self, variant: Variant, seed: int) -> Result:
        with self.setup.fresh():
            if self._is_built:
                return self.setup.run(variant.choice, seed)
            scenario = {**self._scenario(variant.choice), "seed": seed}
            return finished(self.setup.stage(scenario), scenario)

    def _scenario(self, choice: Json) -> Json:
        valid = _naming(choice, lambda: check_scenario(self._make(**choice), self.setup.attached))
        valid.pop("expect", None)
        return dict(valid)

    def run(self, choices: Sequence[Json]) -> tuple[list[Variant], str | None]:
        """The variants, and what kept some of their runs from happening."""
        first, tasks = self._first_seed, list(choices)
        if self._is_built:
            variants, size = list(map(Variant, choices)), _JOBS_ASSUMED_IN_A_MODEL
        else:
            scenarios = list(map(self._scenario, choices))
            first = scenarios[0].get("seed") if first is None else first
            size = sum(count_jobs(each["flows"]) for each in scenarios) // len(scenarios)
            # A bad engine or processor is then one error, and not one for each run.
            with self.setup.fresh(), self.setup.stage({**scenarios[0], "flows": []}):
                pass
            tasks = list(map(flatten, scenarios))
            variants = list(map(self._variant, choices, tasks))
        runs = list(product(tasks, range(first or 0, (first or 0) + self._seeds)))
        run = partial(_run_built if self._is_built else _run_scenario, self.setup, self._warmup)
        label = "sweep" if self._options.get("progress", True) else None
        batch = run_all(run, runs, self.setup.weigh(size), self._processes, label)
        for number, measures in batch.results.items():
            variants[number // self._seeds].runs[runs[number][1]] = measures
        for number, problem in batch.errors.items():
            variants[number // self._seeds].errors[runs[number][1]] = problem
        return variants, batch.stopped_by

    def _variant(self, choice: Json, flat: Json) -> Variant:
        is_random = self.setup.has_code or not _RANDOM_KEYS.isdisjoint(_keys_in(flat))
        may_fail = any(0 < behavior.get("failRate", 0) < 1 for behavior in flat["behaviors"])
        return Variant(choice, is_random, may_fail)


def _keys_in(flat: Json) -> Iterator[str]:
    values: list[Any] = [flat]
    for value in values:  # grows as it goes
        if isinstance(value, dict):
            yield from value
            values += value.values()
        elif isinstance(value, list):
            values += value


def _naming(choice: Json, action: Callable[[], Any]) -> Any:
    """Say in an error which variant it is of."""
    try:
        return action()
    except InputError as error:
        named = ", ".join(f"{name}={brief(value)}" for name, value in choice.items())
        raise InputError(f"with {named}: {error}" if named else str(error)) from None


def _run_scenario(setup: Setup, warmup: int, task: tuple[Json, int]) -> Measures:
    flat, seed = task
    scenario = {**unflatten(flat), "seed": seed}
    with setup.fresh():
        return measure(finished(setup.stage(scenario), scenario).history, warmup)


def _run_built(setup: Setup, warmup: int, task: tuple[Json, int]) -> Measures:
    with setup.fresh():
        return measure(setup.run(*task).history, warmup)

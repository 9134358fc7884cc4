"""Runs the variants of a sweep or of a search for capacity, each with the same seeds."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from flowsim.client.options import PositiveCount
from flowsim.results.result import Result
from flowsim.scenario.arrivals import expected_jobs
from flowsim.scenario.checks import check_scenario
from flowsim.scenario.running import Options
from flowsim.simulation.simulation import Simulation
from flowsim.studies.answers import caveats_of
from flowsim.studies.parallel import run_all
from flowsim.studies.setup import Builder, Setup, backoff_strategies
from flowsim.studies.sweeps.chances import chances_in
from flowsim.studies.sweeps.estimates import Variant
from flowsim.studies.sweeps.measures import Measures, measure
from flowsim.studies.sweeps.parameters import with_parameters
from flowsim.support.errors import InputError
from flowsim.support.flat import Json, flatten, unflatten
from flowsim.support.times import Time
from flowsim.support.validation import brief, validate

_JOBS_ASSUMED_IN_A_MODEL = 100
_FEWEST_SEEDS, _MOST_SEEDS, _JOBS_FOR_A_VARIANT = 5, 100, 50_000


class VariantRunner:
    """Runs variants of `source`, which is a checked scenario or a function of their parameters.

    If `seeds` is None, the number is chosen from the size of the first variants that are run.
    """

    def __init__(
        self,
        source: Json | Builder,
        first_choice: Json,
        seeds: int | None,
        warmup: Time,
        processes: int | None,
        options: Options,
    ) -> None:
        self._seeds: int | None = validate(PositiveCount | None, seeds, "seeds")
        self._warmup: int = validate(Time, warmup, "warmup")
        self._first_seed: int | None = validate(int | None, options.get("seed"), "seed")
        self.caveats: dict[str, None] = {}  # of all the scenarios that were run, once each
        self._processes = processes
        self._options = options
        self._make = source if callable(source) else partial(with_parameters, source)
        # Whether `_make` must be called for each run. Otherwise once for each variant will do.
        self._is_built = False
        if callable(source):
            self.setup = Setup(options, builder=source)
            self._is_built = self._needs_each_run(source, first_choice)
        if not self._is_built:
            self.setup = Setup(options, None if callable(source) else source)

    def _needs_each_run(self, function: Builder, choice: Json) -> bool:
        """Builds the first variant, and says whether what came back can serve only one run.

        A mistake in the function is reported here, and so not once for each run.
        """
        with self.setup.fresh():
            built = _naming_variant(
                choice, partial(self.setup.build, choice, self._first_seed or 0)
            )
            if isinstance(built, Simulation):
                built.close()
            elif isinstance(built, dict):
                self.caveats |= dict.fromkeys(caveats_of(built))
        seed = inspect.signature(function).parameters.get("seed")
        needs_seed = seed is not None and seed.default is seed.empty
        return not isinstance(built, dict) or needs_seed or bool(backoff_strategies(built))

    def replay(self, variant: Variant, seed: int) -> Result:
        with self.setup.fresh():
            if self._is_built:
                return self.setup.run_built(variant.choice, seed)
            return self.setup.run({**self._scenario(variant.choice), "seed": seed})

    def _scenario(self, choice: Json) -> Json:
        valid = _naming_variant(
            choice, lambda: check_scenario(self._make(**choice), self.setup.attached)
        )
        valid.pop("expect", None)
        self.caveats |= dict.fromkeys(caveats_of(valid))
        return dict(valid)

    def run(self, choices: Sequence[Json]) -> tuple[list[Variant], str | None]:
        """Runs each choice of parameters with each seed. Also says why, if it stopped early."""
        first, tasks = self._first_seed, list(choices)
        if self._is_built:
            variants, size = list(map(Variant, choices)), _JOBS_ASSUMED_IN_A_MODEL
        else:
            scenarios = list(map(self._scenario, choices))
            first = scenarios[0].get("seed") if first is None else first
            size = sum(map(expected_jobs, scenarios)) // len(scenarios)
            self.setup.check_can_stage(scenarios[0])
            tasks = list(map(flatten, scenarios))
            chances = (chances_in(scenario, self.setup.has_code) for scenario in scenarios)
            variants = list(map(Variant, choices, chances))
        if self._seeds is None:
            self._seeds = min(max(_JOBS_FOR_A_VARIANT // max(size, 1), _FEWEST_SEEDS), _MOST_SEEDS)
        runs = list(product(tasks, range(first or 0, (first or 0) + self._seeds)))
        run = partial(_run_built if self._is_built else _run_scenario, self.setup, self._warmup)
        label = "sweep" if self._options.get("progress", True) else None
        work = self.setup.weigh(size)
        batch = run_all(run, runs, work, self._processes, label, self.setup.code_id)
        for number, measures in batch.results.items():
            variants[number // self._seeds].runs[runs[number][1]] = measures
        for number, problem in batch.errors.items():
            variants[number // self._seeds].errors[runs[number][1]] = problem
        return variants, batch.stopped_by


def _naming_variant(choice: Json, action: Callable[[], Any]) -> Any:
    """Calls `action`, and puts the variant's parameters in front of any InputError."""
    try:
        return action()
    except InputError as error:
        named = ", ".join(f"{name}={brief(value)}" for name, value in choice.items())
        raise InputError(f"with {named}: {error}" if named else str(error)) from None


def _run_scenario(setup: Setup, warmup: int, task: tuple[Json, int]) -> Measures:
    flat, seed = task
    with setup.fresh():
        return measure(setup.run({**unflatten(flat), "seed": seed}).history, warmup)


def _run_built(setup: Setup, warmup: int, task: tuple[Json, int]) -> Measures:
    with setup.fresh():
        return measure(setup.run_built(*task).history, warmup)

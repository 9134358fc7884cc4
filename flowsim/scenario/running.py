"""Runs a scenario from a file or a dict."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowsim.client.codec import Json
from flowsim.errors import InputError
from flowsim.results.result import Result
from flowsim.scenario.checks import check_scenario
from flowsim.scenario.expectations import unmet_expectations
from flowsim.scenario.files import parse, read_text
from flowsim.scenario.staging import stage
from flowsim.scenario.yaml_reader import line_of
from flowsim.simulation.attempt import Processor, processor_work
from flowsim.simulation.simulation import Simulation
from flowsim.simulation.snapshot import take_record
from flowsim.simulation.world import collecting_rarely
from flowsim.validation import Fault

Source = str | os.PathLike[str] | Mapping[str, Any]

_MOST_CHARACTERS_TO_SEARCH = 5_000_000


def run(
    scenario: Source,
    *,
    seed: int | None = None,
    engine: str = "memory",
    processors: Mapping[str, Processor] | None = None,
    progress: bool = True,
) -> Result:
    """Run a scenario to its end, or to its `until`, and compare it with its `expect`.

    `processors` gives Python functions for the workers of some queues, by queue name.
    """
    with collecting_rarely():
        valid, simulation = _prepare(scenario, seed, engine, processors or {}, progress)
        with simulation:
            if "until" in valid:
                simulation.run_until(valid["until"])
            else:
                simulation._world.advance()
            record = take_record(simulation._world)
        return Result(record, unmet_expectations(valid.get("expect", {}), record))


def load(
    scenario: Source,
    *,
    seed: int | None = None,
    engine: str = "memory",
    processors: Mapping[str, Processor] | None = None,
    progress: bool = True,
) -> Simulation:
    """A scenario as a Simulation at time 0, to step through. `until` and `expect` are unused."""
    with collecting_rarely():
        return _prepare(scenario, seed, engine, processors or {}, progress)[1]


def _prepare(
    source: Source,
    seed: int | None,
    engine: str,
    processors: Mapping[str, Processor],
    progress: bool,
) -> tuple[Json, Simulation]:
    works = {queue: processor_work(processor) for queue, processor in processors.items()}
    if isinstance(source, str | os.PathLike):
        scenario = _read(Path(source), list(works))
    else:
        scenario = check_scenario(dict(source) if isinstance(source, Mapping) else source, works)
    simulation = Simulation(
        seed=scenario.get("seed", 0) if seed is None else seed,
        engine=engine,
        patience=scenario.get("patience", 1),
        progress=progress,
    )
    stage(simulation._world, scenario, works)
    return scenario, simulation


def _read(path: Path, processed_queues: list[str]) -> Json:
    try:
        text = read_text(path)
        return check_scenario(parse(text, path), processed_queues)
    except Fault as fault:
        line = line_of(text[:_MOST_CHARACTERS_TO_SEARCH], fault.place)
        raise InputError(f"{path}: {f'line {line}: ' if line else ''}{fault}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

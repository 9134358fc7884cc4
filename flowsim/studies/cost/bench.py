"""`bench`: what standard trees of several sizes cost flowsim and Redis."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from math import log10
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd
import psutil
from joblib.externals.loky import ProcessPoolExecutor

from flowsim import trees
from flowsim.client.codec import Json
from flowsim.client.options import FlowJob, PositiveCount
from flowsim.scenario.running import Options, run
from flowsim.studies.cost.redis_cost import real_time, redis_cost, size
from flowsim.studies.parallel import run_all
from flowsim.support.markup import text_table
from flowsim.support.times import readable
from flowsim.support.validation import validate
from flowsim.timing.durations import Duration
from flowsim.timing.start import Start

Shape = Literal["wide", "balanced", "random", "chain"]

_BUILDERS: dict[str, Callable[[int], FlowJob]] = {
    "wide": trees.wide,
    "balanced": lambda jobs: trees.balanced(10, round(log10(jobs))),
    "random": trees.random,
    "chain": trees.chain,
}
_SECONDS_BETWEEN_LOOKS = 0.02
_QUIET: Options = {"progress": False}
_MOST_LEVELS_TO_REMOVE = 1000  # the script recurses, and a deep chain overflows Lua's stack


class OwnCost(NamedTuple):
    """The time and memory that flowsim itself takes for a run."""

    jobs: int
    depth: int
    end_time: int
    wall_seconds: float
    memory: int


def own_cost(build: Callable[[], Json], **options: Any) -> OwnCost:
    """Builds and runs a scenario in a fresh process. The time includes checks and the timeline."""
    with ProcessPoolExecutor(1) as executor:
        process = psutil.Process(executor.submit(os.getpid).result())
        executor.submit(_warm_up, options).result()
        timing, peak = executor.submit(_timed, build, options), 0
        # Memory is watched from here, since a second thread would slow that process down.
        while not wait([timing], _SECONDS_BETWEEN_LOOKS).done:
            with suppress(psutil.NoSuchProcess):  # then `result` says that it died
                peak = max(peak, process.memory_info().rss)
        cost: OwnCost
        cost, before = timing.result()
    return cost._replace(memory=max(cost.memory, peak - before))


def _warm_up(options: Options) -> None:
    scenario = {"flows": [trees.wide(1)], "workers": [{"queueName": "work"}]}
    _ = run(scenario, **options | _QUIET).timeline


def _timed(build: Callable[[], Json], options: Options) -> tuple[OwnCost, int]:
    """Runs in the fresh process. Returns the cost, and the process's memory before the run."""
    scenario, process = build(), psutil.Process()
    before, start = process.memory_info().rss, perf_counter()
    result = run(scenario, **options | _QUIET)
    _ = result.timeline
    seconds, memory = perf_counter() - start, process.memory_info().rss - before
    forest = result.history.forest
    return OwnCost(len(forest.depth), max(forest.depth), result.end_time, seconds, memory), before


def bench(
    shapes: Sequence[Shape] = get_args(Shape),
    sizes: Sequence[int] = (100, 1000, 10_000),
    *,
    workers: int = 4,
    concurrency: int = 25,
    duration: Duration = 100,
    engine: str = "memory",
    bullmq: str | Path | None = None,
    start: Start | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each shape and size, with `virtual_`, `flowsim_` and `redis_` columns."""
    shapes = validate(list[Shape], [shapes] if isinstance(shapes, str) else list(shapes), "shapes")
    sizes = validate(list[PositiveCount], list(sizes), "sizes")
    validate(Duration, duration, "duration")
    for name, number in (("workers", workers), ("concurrency", concurrency)):
        validate(PositiveCount, number, name)
    pool = {"queueName": "work", "count": workers, "opts": {"concurrency": concurrency}}
    rest = {"workers": [pool], "behaviors": [{"duration": duration}]}
    options: Options = {"engine": engine, "bullmq": bullmq, "start": start, "progress": False}
    trees.check_size(max(sizes, default=0))
    redis_cost({"flows": [trees.wide(1)], **rest}, **options)  # checks the options

    def row(case: tuple[str, int]) -> Json:
        def build() -> Json:
            return {"flows": [_BUILDERS[case[0]](case[1])], **rest}

        own, cost = own_cost(build, bullmq=bullmq, start=start), redis_cost(build(), **options)
        removal = None
        if own.depth <= _MOST_LEVELS_TO_REMOVE:
            waiting = {"flows": build()["flows"], "actions": [{"job": "root", "call": "remove"}]}
            removal = redis_cost(waiting, **options)
        figures = {
            "shape": case[0],
            "jobs": own.jobs,
            "depth": own.depth,
            "virtual_end_time": own.end_time,
            "flowsim_wall_time": own.wall_seconds * 1000,
            "flowsim_memory": own.memory,
            "redis_keys": cost.peak_keys,
            "redis_memory": cost.peak_memory,
            "redis_commands_per_job": cost.commands_per_job,
            "redis_add_blocks": cost.heaviest.blocks_for,
            "redis_remove_blocks": removal and removal.heaviest.blocks_for,
        }
        if cost.measured:
            figures["measured_memory"] = cost.measured.memory
            figures["measured_add_blocks"] = cost.measured.longest_block
            measured = removal and removal.measured
            figures["measured_remove_blocks"] = measured and measured.longest_block
        return figures

    cases = [(shape, jobs) for shape in shapes for jobs in sizes]
    batch = run_all(row, cases, 0, 1, "bench" if progress else None)  # timings need a quiet machine
    frame = pd.DataFrame(list(batch.results.values()))
    broken = (f"{cases[n][0]} of {cases[n][1]:,}: {error}" for n, error in batch.errors.items())
    frame.attrs = {"errors": list(broken), "stopped_by": batch.stopped_by}
    return frame


def as_text(frame: pd.DataFrame) -> str:
    """The table as the command prints it, with each column's prefix in a heading above."""

    def cell(column: str, value: Any) -> str:
        if pd.isna(value) or isinstance(value, str):
            return value if isinstance(value, str) else "-"
        if column.endswith(("_blocks", "_wall_time")):
            return real_time(value)
        if column.endswith("memory"):
            return size(value)
        return readable(value) if column == "virtual_end_time" else f"{value:,.0f}"

    groups, names = [], []
    for column in frame.columns:
        group, name = column.split("_", 1) if "_" in column else ("", column)
        groups.append("" if f"{group}:" in groups or not group else f"{group}:")
        names.append(name.replace("_per_job", "/job").replace("_", " "))
    rows = [list(map(cell, frame.columns, row)) for row in frame.itertuples(index=False)]
    return text_table(groups, [names, *rows])

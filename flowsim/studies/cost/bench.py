"""The ready-made study of size and depth."""

import threading
from collections.abc import Callable, Sequence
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
from flowsim.markup import text_table
from flowsim.scenario.running import Options, run
from flowsim.studies.cost.redis_cost import real_time, redis_cost, size
from flowsim.studies.parallel import run_all
from flowsim.times import readable
from flowsim.timing.durations import Duration
from flowsim.validation import validate

Shape = Literal["wide", "balanced", "random", "chain"]

_BUILDERS: dict[str, Callable[[int], FlowJob]] = {
    "wide": trees.wide,
    "balanced": lambda jobs: trees.balanced(10, round(log10(jobs))),
    "random": trees.random,
    "chain": trees.chain,
}
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_LEVELS_TO_REMOVE = 1000  # the script recurses, and a deep chain overflows Lua's stack


class OwnCost(NamedTuple):
    jobs: int
    depth: int
    end_time: int
    wall_seconds: float
    memory: int


def own_cost(build: Callable[[], Json], **options: Any) -> OwnCost:
    """Build a scenario in a fresh process, and time it from checks to timeline."""
    with ProcessPoolExecutor(1) as executor:
        cost: OwnCost = executor.submit(_timed, build, options).result()
    return cost


def _timed(build: Callable[[], Json], options: Options) -> OwnCost:
    options = {**options, "progress": False}
    warm_up = {"flows": [trees.wide(1)], "workers": [{"queueName": "work"}]}
    _ = run(warm_up, **options).timeline
    scenario, process, over = build(), psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not over.wait(_SECONDS_BETWEEN_LOOKS):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = perf_counter()
    result = run(scenario, **options)
    _ = result.timeline
    seconds = perf_counter() - start
    over.set()
    memory = max(*resident, process.memory_info().rss) - resident[0]
    forest = result.history.forest
    return OwnCost(len(forest.depth), max(forest.depth), result.end_time, seconds, memory)


def bench(
    shapes: Sequence[Shape] = get_args(Shape),
    sizes: Sequence[int] = (100, 1000, 10_000),
    *,
    workers: int = 4,
    concurrency: int = 25,
    duration: Duration = 100,
    engine: str = "memory",
    bullmq: str | Path | None = None,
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
    options: Options = {"engine": engine, "bullmq": bullmq, "progress": False}
    trees.check_size(max(sizes, default=0))
    redis_cost({"flows": [trees.wide(1)], **rest}, **options)  # checks the options

    def row(case: tuple[str, int]) -> Json:
        def build() -> Json:
            return {"flows": [_BUILDERS[case[0]](case[1])], **rest}

        own, cost = own_cost(build, bullmq=bullmq), redis_cost(build(), **options)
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

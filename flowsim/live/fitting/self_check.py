"""Runs a fitted model, and compares its flows' latencies with those that were observed."""

from collections import defaultdict
from itertools import chain
from math import ceil, isnan
from statistics import mean
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.live.fitting.arrival_fit import without_the_first
from flowsim.live.fitting.shapes import descendants
from flowsim.live.fitting.workload import WorkloadModel
from flowsim.results.percentiles import percentile
from flowsim.scenario.running import run
from flowsim.support.markup import clipped, text_table
from flowsim.support.times import readable

_JOBS_TO_SIMULATE = 10_000
_MOST_SEEDS = 5
_SHARES = (0.5, 0.95)
_WORST_GOOD_ERROR = 0.15
_NEGLIGIBLE = 20  # milliseconds
_ENOUGH_TO_JUDGE = 30


class CheckRow(NamedTuple):
    """The latencies of one kind of flow, in milliseconds from add to finish."""

    name: str
    queue_name: str
    flows: int  # that were seen to finish
    observed_p50: float
    simulated_p50: float
    observed_p95: float
    simulated_p95: float


class SelfCheck:
    """The comparison of a model with what was observed. Of a long period, it takes only the end."""

    def __init__(self, model: WorkloadModel) -> None:
        skipped, jobs = _part_to_compare(model)
        self._span = model.span - skipped
        streams = model.scenario["arrivals"].items()
        arrivals = {name: without_the_first(skipped, stream) for name, stream in streams}
        seeds = range(min(ceil(_JOBS_TO_SIMULATE / jobs), _MOST_SEEDS))
        runs = [_latencies(model.scenario | {"arrivals": arrivals}, seed) for seed in seeds]
        self.rows: list[CheckRow] = []
        self._off: list[str] = []
        for kind, roots in sorted(model.roots.items(), key=lambda pair: -len(pair[1])):
            recent = (root for root in roots if root.added >= model.start + skipped)
            real = sorted(root.finished - root.added for root in recent if root.finished)
            each = [sorted(latencies[kind.queue.key, kind.name]) for latencies in runs]
            pooled = sorted(chain.from_iterable(each))
            figures = (percentile(times, share) for share in _SHARES for times in (real, pooled))
            self.rows.append(CheckRow(kind.name, kind.queue.title, len(real), *figures))
            if len(real) >= _ENOUGH_TO_JUDGE and not all(_fits(real, each, s) for s in _SHARES):
                self._off.append(repr(clipped(kind.name, 40)))

    def __str__(self) -> str:
        heading = ["flow", "queue", "seen"]
        heading += ["p50 observed", "simulated", "p95 observed", "simulated"]
        lines = [
            f"Check, from add to finish over the last {readable(self._span)}:",
            text_table(heading, list(map(_cells, self.rows))),
        ]
        if self._off:
            lines.append(
                f"The model does not fit {', '.join(self._off)}. Correct what it assumed, above all"
                " the workers, before you rely on it."
            )
        return "\n".join(lines)


def _part_to_compare(model: WorkloadModel) -> tuple[int, int]:
    """How much of the period to skip, and about how many jobs are in the rest."""
    sizes = {
        kind: mean(len(descendants(root)) for root in roots[-50:])
        for kind, roots in model.roots.items()
    }
    jobs, skipped = 0.0, 0
    for root in sorted(chain.from_iterable(model.roots.values()), key=lambda root: -root.added):
        jobs, skipped = jobs + sizes[root.kind], root.added - model.start
        if jobs >= 2 * _JOBS_TO_SIMULATE:
            break
    return min(skipped - skipped % 1000, model.span - 1000), ceil(jobs)


def _latencies(scenario: Json, seed: int) -> dict[tuple[str, str], list[int]]:
    """Runs the scenario, and returns its flows' latencies by the root's queue and name."""
    history, latencies = run(scenario, seed=seed, progress=False).history, defaultdict(list)
    for flow in history.flows:
        if flow.latency is not None:
            latencies[history.jobs[flow.job].queue_key, flow.name].append(flow.latency)
    return latencies


def _fits(real: list[int], runs: list[list[int]], share: float) -> bool:
    """Whether an observed percentile is near that of some simulated run. Reality is one run too."""
    observed = percentile(real, share)
    margin = max(_WORST_GOOD_ERROR * observed, _NEGLIGIBLE)
    simulated = [percentile(times, share) for times in runs if times]
    return bool(simulated) and min(simulated) - margin <= observed <= max(simulated) + margin


def _cells(row: CheckRow) -> list[str]:
    times = ("-" if isnan(time) else readable(round(time)) for time in row[3:])
    return [clipped(row.name, 40), clipped(row.queue_name, 40), f"{row.flows:,}", *times]

"""Runs a fitted model, and compares its latencies and busy slots with those that were observed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil, isnan
from statistics import mean
from typing import NamedTuple

from flowsim.live.fitting.occupancy import Span, busy_slots, time_within
from flowsim.live.fitting.shapes import descendants
from flowsim.live.fitting.workload import WorkloadModel
from flowsim.results.history import History
from flowsim.results.percentiles import percentile
from flowsim.results.why.wording import listed
from flowsim.scenario.running import run
from flowsim.support.markup import clipped, text_table
from flowsim.support.times import readable

_JOBS_TO_SIMULATE = 10_000
_MOST_SEEDS = 5
_SHARES = (0.5, 0.95)
_WORST_GOOD_ERROR = 0.15
_NEGLIGIBLE = 20  # milliseconds
_ENOUGH_TO_JUDGE = 30
_WORST_ERROR_IN_SLOTS = 0.25
_NEGLIGIBLE_SLOTS = 0.5


class CheckRow(NamedTuple):
    """The latencies of one kind of flow, in milliseconds from add to finish."""

    name: str
    queue_name: str
    flows: int  # that were seen to finish
    observed_p50: float
    simulated_p50: float
    observed_p95: float
    simulated_p95: float


class BusySlotsRow(NamedTuple):
    """The mean number of one queue's slots that were in use."""

    queue_name: str
    observed: float
    simulated: float


class SelfCheck:
    """The comparison of a model with what was observed. Of a long period, it takes only the end."""

    def __init__(self, model: WorkloadModel) -> None:
        skipped, jobs = _part_to_compare(model)
        self._model, self._start, self._span = model, model.start + skipped, model.span - skipped
        scenario = model.shortened(skipped)
        seeds = range(min(ceil(_JOBS_TO_SIMULATE / jobs), _MOST_SEEDS))
        runs = [run(scenario, seed=seed, progress=False).history for seed in seeds]
        self._off: list[str] = []
        self.rows = list(self._compare_latencies(runs))
        self.slots = list(self._compare_slots(runs))

    @property
    def misfit(self) -> str | None:
        """The sentence that says what the model gets wrong, if anything."""
        if not self._off:
            return None
        return (
            f"The model does not fit {listed(self._off)}. Correct what it assumed, above all the"
            " workers, before you rely on it."
        )

    def _compare_latencies(self, runs: Sequence[History]) -> Iterator[CheckRow]:
        latencies = [_latencies(history, self._model.now - self._start) for history in runs]
        for kind, roots in sorted(self._model.roots.items(), key=lambda pair: -len(pair[1])):
            recent = (root for root in roots if root.added >= self._start)
            real = sorted(root.finished - root.added for root in recent if root.finished)
            each = [sorted(times[kind.queue.key, kind.name]) for times in latencies]
            pooled = sorted(chain.from_iterable(each))
            figures = (percentile(times, share) for share in _SHARES for times in (real, pooled))
            if len(real) >= _ENOUGH_TO_JUDGE and not all(_fits(real, each, s) for s in _SHARES):
                self._off.append(f"the latency of {clipped(kind.name, 40)!r}")
            yield CheckRow(kind.name, kind.queue.title, len(real), *figures)

    def _compare_slots(self, runs: Sequence[History]) -> Iterator[BusySlotsRow]:
        """Compares the mean number of slots in use in each queue.

        A run starts with empty slots, while the server may have been busy already. So the observed
        figure is accepted anywhere between the run's own and what `_work_begun` gives.
        """
        model, spans = self._model, [_spans_by_queue(history, self._start) for history in runs]
        for queue, source in model.sources.items():
            end = min(self._start + self._span, model.end)
            if not (seen := busy_slots(source, model.by_queue[queue], self._start, end)):
                continue
            (start, end), observed = seen
            own = [time_within(each[queue.key], start, end) / (end - start) for each in spans]
            slots = self._model.slots.get(queue, 0)
            begun = [min(_work_begun(each[queue.key], start, end), slots) for each in spans]
            margin = max(_WORST_ERROR_IN_SLOTS * observed, _NEGLIGIBLE_SLOTS)
            if not min(own + begun) - margin <= observed <= max(own + begun) + margin:
                self._off.append(f"the busy slots of queue {clipped(queue.title, 40)!r}")
            if observed or any(begun):
                yield BusySlotsRow(queue.title, observed, float(mean(begun)))

    def __str__(self) -> str:
        heading = ["flow", "queue", "seen"]
        heading += ["p50 observed", "simulated", "p95 observed", "simulated"]
        lines = [
            f"Check, from add to finish over the last {readable(self._span)}:",
            text_table(heading, list(map(_cells, self.rows))),
        ]
        if self.slots:
            rows = [[clipped(name, 40), *(f"{n:.1f}" for n in both)] for name, *both in self.slots]
            lines.append(text_table(["queue", "busy slots observed", "simulated"], rows))
        return "\n".join([*lines, self.misfit] if self.misfit else lines)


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


def _latencies(history: History, until: int) -> dict[tuple[str, str], list[int]]:
    """The latencies of the flows that finished by `until`, by the root's queue and name."""
    latencies = defaultdict(list)
    for flow in history.flows:
        if flow.latency is not None and flow.added_at + flow.latency <= until:
            latencies[history.jobs[flow.job].queue_key, flow.name].append(flow.latency)
    return latencies


def _spans_by_queue(history: History, start: int) -> defaultdict[str, list[Span]]:
    """When each attempt of a run held a slot, if the run began at `start`."""
    spans = defaultdict(list)
    for stint in history.stints:
        spans[history.jobs[stint.job].queue_key].append((start + stint.start, start + stint.end))
    return spans


def _work_begun(spans: Sequence[Span], start: int, end: int) -> float:
    """The mean slots in use if each attempt that began in the period had also ended in it."""
    return sum(last - first for first, last in spans if start <= first < end) / (end - start)


def _fits(real: list[int], runs: list[list[int]], share: float) -> bool:
    """Whether an observed percentile is near that of some simulated run. Reality is one run too."""
    observed = percentile(real, share)
    margin = max(_WORST_GOOD_ERROR * observed, _NEGLIGIBLE)
    simulated = [percentile(times, share) for times in runs if times]
    return bool(simulated) and min(simulated) - margin <= observed <= max(simulated) + margin


def _cells(row: CheckRow) -> list[str]:
    times = ("-" if isnan(time) else readable(round(time)) for time in row[3:])
    return [clipped(row.name, 40), clipped(row.queue_name, 40), f"{row.flows:,}", *times]

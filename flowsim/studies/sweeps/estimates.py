"""A variant's figures over its seeds: for the whole, for each queue and for each kind of flow."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flowsim.client.codec import to_json
from flowsim.results.queue_figures import QueueFigures
from flowsim.studies.sweeps import intervals
from flowsim.studies.sweeps.chances import Chances
from flowsim.studies.sweeps.intervals import Estimate
from flowsim.studies.sweeps.measures import FlowCounts, Measures, total
from flowsim.support.flat import Json

LATENCIES = {"latency_p50": 0.5, "latency_p95": 0.95, "latency_p99": 0.99}
SHARES = ("stuck", "failed", "open", "lost")
_WAITS = {"wait_p50": 0.5, "wait_p95": 0.95}
_QUEUE_MEANS = ("throughput", "peak_backlog", "backlog", "worker_time")
QUEUE_METRICS = ("utilisation", *_WAITS, *_QUEUE_MEANS)

Estimates = dict[str, Estimate]


@dataclass
class Variant:
    """One combination of a sweep's parameters."""

    choice: Json
    chances: Chances = field(default_factory=Chances)
    runs: dict[int, Measures] = field(default_factory=dict)  # by seed
    errors: dict[int, str] = field(default_factory=dict)

    @property
    def labels(self) -> Json:
        """The parameters' values as numbers or text, which a DataFrame can group by."""
        return {name: _label(value) for name, value in self.choice.items()}

    @cached_property
    def is_exact(self) -> bool:
        """Whether nothing is left to chance, so that more seeds would give the same figures."""
        runs = list(self.runs.values())
        return not self.chances.is_random and len(runs) > 1 and runs.count(runs[0]) == len(runs)

    @cached_property
    def overloads(self) -> dict[str, float]:
        """The queues that get work faster than they can do it, with the ratio of the two.

        Such a queue's latency is set by how long the arrivals last.
        """
        work, supply = defaultdict[str, float](float), defaultdict[str, float](float)
        for run in self.runs.values() if self.chances.is_fed_steadily else ():
            for queue in run.queues:
                if queue.was_full and queue.end > queue.start:
                    slots = queue.slot_time / (queue.end - queue.start)
                    work[queue.queue_name] += queue.busy_time
                    supply[queue.queue_name] += slots * run.arrival_span
        return {name: work[name] / supply[name] for name in work if work[name] > supply[name] > 0}

    def overall(self, queue_names: Sequence[str] = ()) -> Estimates:
        runs = self.runs.values()
        return self._settled(
            {
                "end_time": self._mean([run.end_time for run in runs]),
                "throughput": self._mean([run.throughput for run in runs]),
                "utilisation": intervals.mean([run.utilisation(queue_names) for run in runs], 1),
                **_of_flows([run.flows for run in runs], self.chances.rare_flows),
            }
        )

    def by_queue(self) -> Iterator[tuple[str, Estimates]]:
        queues: dict[str, list[QueueFigures]] = defaultdict(list)
        for run in self.runs.values():
            for queue in run.queues:
                queues[queue.queue_key].append(queue)
        for key, rows in queues.items():
            # In a run that never used the queue, nothing happened there.
            rows += [QueueFigures(key, 0, 1)] * (len(self.runs) - len(rows))
            waits = intervals.percentile(
                [row.waits for row in rows], list(_WAITS.values()), self.chances.rare_jobs
            )
            found = {name: self._mean([getattr(r, name) for r in rows]) for name in _QUEUE_MEANS}
            found["utilisation"] = intervals.mean([row.utilisation for row in rows], 1)
            yield key, self._settled(found | dict(zip(_WAITS, waits, strict=True)))

    def by_kind(self, kind_of: Callable[[str], str]) -> Iterator[tuple[str, int, Estimates]]:
        """Each kind of flow, with how many there were in all runs."""
        kinds: dict[str, dict[int, list[FlowCounts]]] = defaultdict(lambda: defaultdict(list))
        for seed, run in self.runs.items():
            for name, counts in run.by_name.items():
                kinds[kind_of(name)][seed].append(counts)
        for kind, by_seed in kinds.items():
            runs = [total(by_seed[seed]) for seed in self.runs]
            found = _of_flows(runs, self.chances.rare_flows)
            yield kind, sum(run.flows for run in runs), self._settled(found)

    def on_time(self, deadline: int) -> Estimate:
        """The share of flows that completed within this time of being added."""
        runs = [run.flows for run in self.runs.values()]
        hits = [sum(latency <= deadline for latency in run.latencies) for run in runs]
        found = intervals.share(hits, [run.flows for run in runs], self.chances.rare_flows)
        return _exact(found) if self.is_exact else found

    def _mean(self, values: Sequence[float]) -> Estimate:
        return intervals.mean(values, is_smooth=self.chances.is_smooth)

    def _settled(self, found: Estimates) -> Estimates:
        return {name: _exact(each) for name, each in found.items()} if self.is_exact else found


def _exact(estimate: Estimate) -> Estimate:
    return Estimate(estimate.value, estimate.value, estimate.value)


def _of_flows(runs: Sequence[FlowCounts], rare_flows: float) -> Estimates:
    latencies = intervals.percentile(
        [run.latencies for run in runs], list(LATENCIES.values()), rare_flows
    )
    flows = [run.flows for run in runs]
    shares = {
        name: intervals.share([run.states[name] for run in runs], flows, rare_flows)
        for name in SHARES
    }
    return dict(zip(LATENCIES, latencies, strict=True)) | shares


def _label(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    return to_json(value) if isinstance(value, dict | list) else str(value).replace("None", "none")

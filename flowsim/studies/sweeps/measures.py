"""The figures of one run, small enough to send between processes and to keep for every run."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import NamedTuple

from flowsim.results.history import History
from flowsim.results.queue_figures import QueueFigures, queue_figures


@dataclass(slots=True)
class FlowCounts:
    states: Counter[str] = field(default_factory=Counter)
    latencies: "array[int]" = field(default_factory=lambda: array("q"))  # of those that completed

    @property
    def flows(self) -> int:
        return self.states.total()


def total(parts: Iterable[FlowCounts]) -> FlowCounts:
    whole = FlowCounts()
    for part in parts:
        whole.states.update(part.states)
        whole.latencies += part.latencies
    return whole


class Measures(NamedTuple):
    outcome: str
    end_time: int
    jobs: int
    arrival_span: int  # from the first flow that is counted to the last
    by_name: dict[str, FlowCounts]  # by the root's name
    queues: list[QueueFigures]

    @property
    def flows(self) -> FlowCounts:
        return total(self.by_name.values())

    @property
    def throughput(self) -> float:
        return sum(queue.throughput for queue in self.queues) if self.queues else nan

    def utilisation(self, queue_names: Sequence[str] = ()) -> float:
        """The share of workers' slot time that was in use, on these queues or else on all."""
        queues = [each for each in self.queues if each.queue_name in queue_names or not queue_names]
        offered = sum(queue.slot_time for queue in queues)
        return sum(queue.busy_time for queue in queues) / offered if offered else nan


def measure(history: History, warmup: int) -> Measures:
    """A run's figures, leaving out the first `warmup` ms and the flows that were added in it."""
    record, by_name = history.record, defaultdict[str, FlowCounts](FlowCounts)
    for flow in history.flows:
        if flow.added_at >= warmup:
            counts = by_name[flow.name]
            counts.states[flow.state] += 1
            if flow.state == "completed" and flow.latency is not None:
                counts.latencies.append(flow.latency)
    queues = queue_figures(history, (warmup, record.end_time)) if warmup <= record.end_time else []
    for queue in queues:
        queue.waits = array("q", queue.waits)
    added = [flow.added_at for flow in history.flows if flow.added_at >= warmup]
    span = added[-1] - added[0] if added else 0
    facts = record.outcome, record.end_time, len(record.jobs), span
    return Measures(*facts, dict(by_name), queues)

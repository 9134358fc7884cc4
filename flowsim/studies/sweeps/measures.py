"""The figures of one run."""

from collections import Counter
from typing import NamedTuple

from flowsim.flat import Json, unflatten
from flowsim.record import ENDED, Record
from flowsim.results.history import History
from flowsim.scenario.running import finished
from flowsim.studies.parallel import Setup


class Measures(NamedTuple):
    outcome: str
    end_time: int
    jobs: int
    flows: int
    stuck: int
    failed: int
    latencies: list[int]  # from add to completion, of the flows that completed
    throughput: float | None
    utilisation: float | None
    full_queues: set[str]  # at some time, all their workers' slots were in use


def run_and_measure(setup: Setup, flat_scenario_and_seed: tuple[Json, int]) -> Measures:
    flat, seed = flat_scenario_and_seed
    scenario = {**unflatten(flat), "seed": seed}
    scenario.pop("expect", None)
    history = finished(setup.stage(scenario)[0], scenario).history
    record, jobs = history.record, history.jobs
    roots = history.forest.roots
    added, completed = dict.fromkeys(roots, -1), dict[int, int]()
    completions = 0
    for time, job, _, state, *_ in record.transitions:
        completions += state == "completed"
        if job in added:
            if added[job] < 0:
                added[job] = time
            if state == "completed":
                completed[job] = time
    done = [root for root in roots if jobs[root].last_finish == "completed"]
    ended = [root for root in roots if jobs[root].state in ENDED]
    return Measures(
        outcome=record.outcome,
        end_time=record.end_time,
        jobs=len(jobs),
        flows=len(roots),
        stuck=len(roots) - len(ended) if record.outcome == "stuck" else 0,
        failed=sum(jobs[root].last_finish == "failed" for root in ended),
        latencies=[completed[root] - added[root] for root in done],
        throughput=1000 * completions / record.end_time if record.end_time else None,
        utilisation=_utilisation(history),
        full_queues=_full_queues(record),
    )


def _utilisation(history: History) -> float | None:
    end, offered = history.record.end_time, 0
    for worker in history.record.workers:
        if worker.started_at is not None:
            stop = end if worker.stopped_at is None else min(worker.stopped_at, end)
            offered += worker.concurrency * max(stop - worker.started_at, 0)
    used = sum(history.busy_until(stint) - stint.start for stint in history.stints)
    return used / offered if offered else None


def _full_queues(record: Record) -> set[str]:
    slots, active, full = Counter[str](), Counter[str](), set[str]()
    for _, queue_key, concurrency in {worker[:3] for worker in record.workers}:
        slots[queue_key.rpartition(":")[2]] += concurrency
    for _, job, before, state, *_ in record.transitions:
        queue = record.jobs[job].queue
        active[queue] += (state == "active") - (before == "active")
        if state == "active" and active[queue] >= slots[queue]:
            full.add(queue)
    return full

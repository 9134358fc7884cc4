"""The queue and phase that cost the slowest flows most."""

from collections import Counter
from heapq import nlargest
from math import ceil
from typing import NamedTuple

from flowsim.results.history import History
from flowsim.results.why import waiting
from flowsim.results.why.critical_path import RESOURCE, CriticalPaths
from flowsim.results.why.wording import at_place, sentences
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_SLOWEST_PERCENT = 5
_PHRASES = {
    waiting.NO_FREE_SLOT: "waiting for a worker, with no slot free",
    waiting.GLOBAL_CONCURRENCY: "held back by its global concurrency",
    waiting.RATE_LIMIT: "rate-limited",
    waiting.OUTAGE: "waiting through an outage and the reconnection after it",
    waiting.DENIED: "waiting while Redis turned down fetches",
    waiting.BLOCKED: "waiting while its workers' event loops were blocked",
    waiting.WORKERS_PAUSED: "waiting while its workers were paused",
    waiting.NO_LIVE_WORKER: "waiting with no live worker",
    "backoff": "backing off",
    "delay": "delayed",
    "lost to a stall": "in attempts that stalled",
}


class Bottleneck(NamedTuple):
    queue: str
    phase: str  # as in the critical path
    duration: int  # the mean for one of these flows, in milliseconds
    share: float  # of these flows' time
    flows: int  # how many flows the slowest 5% are


def find_bottleneck(history: History, paths: CriticalPaths) -> Bottleneck | None:
    """Adds up the critical paths of the slowest flows. None if no finished flow took any time."""
    finished = [flow for flow in history.flows if flow.latency is not None]
    count = ceil(len(finished) * _SLOWEST_PERCENT / 100)
    costs = Counter[tuple[str, str, str]]()
    for flow in nlargest(count, finished, key=lambda flow: flow.latency or 0):
        for index, phase, duration in paths.time_spent(flow.position):
            job = history.jobs[index]
            costs[job.prefix, job.queue, phase] += duration
    if not costs:
        return None
    (((prefix, queue, phase), time),) = costs.most_common(1)
    name = f"{prefix}:{queue}".removeprefix("bull:")
    return Bottleneck(name, phase, round(time / count), time / costs.total(), count)


def _longest_resource_wait(history: History, queue: str) -> str:
    times: Counter[str] = Counter()
    for wait in history.record.resource_waits:
        if wait.end is not None and history.jobs[wait.job].queue_key.removeprefix("bull:") == queue:
            times[f"{clipped(wait.resource)}{at_place(wait.place)}"] += wait.end - wait.start
    return f"Its processors waited longest for {times.most_common(1)[0][0]}." if times else ""


def describe_bottleneck(history: History, bottleneck: Bottleneck) -> str:
    queue, phase, duration, share, count = bottleneck
    finished = sum(flow.latency is not None for flow in history.flows)
    still_open = sum(flow.state in ("open", "stuck") for flow in history.flows)
    if count > 1:
        who = f"The slowest {count:,} of {finished:,} finished flows each spent on average"
    elif finished > 1:
        who = f"The slowest of {finished:,} finished flows spent"
    else:
        who = "The flow spent"
    return sentences(
        f"Bottleneck: queue '{clipped(queue)}', {_PHRASES.get(phase, phase)}.",
        f"{who} {readable(duration)} that way,",
        f"{share:.0%} of {'their' if count > 1 else 'its'} time.",
        _longest_resource_wait(history, queue) if phase == RESOURCE else "",
        f"Flows that have not finished ({still_open:,}) are left out." if still_open else "",
    )

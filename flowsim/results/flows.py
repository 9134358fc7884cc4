"""The flows of a run. A root whose id is removed and added again makes a new flow each time."""

import json
from collections import defaultdict, deque
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from flowsim.record.format import ENDED, FINISHED, JobRow, Record, ReuseRow
from flowsim.results.forest import Forest
from flowsim.support.flat import Json

FlowState = Literal["completed", "failed", "removed", "stuck", "open", "lost"]

# Under these policies a child's failure releases its parent, whatever its siblings do.
_RELEASING = ("failParentOnFailure", "continueParentOnFailure")
_REVIVING_CALLS = ("run", "resume", "restart", "scale", "deploy")


@dataclass(slots=True)
class Flow:
    """A root job and its descendants, for one use of the root's id."""

    job: int  # its root
    name: str
    added_at: int  # for a scheduler's job, which is added a period early, when it was due
    position: int  # in `Record.transitions`, of the root's finish or else of its last change
    state: FlowState = "open"
    finished_at: int | None = None
    size: int = 0

    @property
    def latency(self) -> int | None:
        return None if self.finished_at is None else self.finished_at - self.added_at


def is_scheduled(job: JobRow) -> bool:
    """Whether a job scheduler added this job."""
    return job.id.startswith("repeat:") and "repeat" in json.loads(job.options)


def find_flows(record: Record, forest: Forest, scenario: Json | None) -> list[Flow]:
    """The flows in the order in which they were added."""
    earlier_uses: dict[int, deque[ReuseRow]] = defaultdict(deque)
    for reuse in record.reuses:
        earlier_uses[reuse.job].append(reuse)
    flows: list[Flow] = []
    flow_of: list[Flow | None] = [None] * len(record.jobs)  # for the latest use of each job's id
    adopted = []  # jobs that were added before their parents
    lost = {(loss.time, loss.job) for loss in record.losses}
    dues = {(time, job): due for time, job, due in record.delays if is_scheduled(record.jobs[job])}
    for position, (time, job, before, state, _, _, _, _) in enumerate(record.transitions):
        if before is None:
            earlier = earlier_uses[job].popleft() if earlier_uses.get(job) else None
            use = earlier or record.jobs[job]
            if use.parent is None or (earlier is None and forest.root[job] == job):
                due = min(max(dues.get((time, job), time), time), record.end_time) if dues else time
                flows.append(Flow(job, use.name, due, position))
                flow_of[job] = flows[-1]
            else:
                flow_of[job] = flow_of[use.parent]
            if (joined := flow_of[job]) is None:
                adopted.append(job)
            else:
                joined.size += 1
        if (flow := flow_of[job]) is None or flow.job != job:
            continue
        if before == "delayed" and time < flow.added_at:  # it was promoted or removed
            flow.added_at = time
        if state in FINISHED:
            flow.state = "completed" if state == "completed" else "failed"
            flow.position, flow.finished_at = position, time
        elif state != "removed":
            flow.state, flow.position, flow.finished_at = "open", position, None
        elif flow.finished_at is None:
            flow.state, flow.position = "lost" if (time, job) in lost else "removed", position
    for job in adopted:
        if (flow := flow_of[forest.root[job]]) is not None:
            flow.size += 1
    if still_open := [flow for flow in flows if flow.state == "open"]:
        stuck = _stuck_jobs(record, forest, scenario)
        for flow in still_open:
            flow.state = "stuck" if stuck[flow.job] else "open"
    return sorted(flows, key=attrgetter("added_at")) if dues else flows


def _stuck_jobs(record: Record, forest: Forest, scenario: Json | None) -> list[bool]:
    """For each job, whether it cannot finish unless someone steps in."""
    jobs = record.jobs
    if record.outcome != "unfinished":
        return [job.state not in ENDED for job in jobs]
    served = _served_queues(record, scenario)
    stuck = [False] * len(jobs)
    for index in reversed(forest.top_down):
        job = jobs[index]
        if job.state in ENDED:
            continue
        stuck[index] = job.queue_key not in served
        if job.state == "waiting-children" and not stuck[index]:
            pending = record.pending[index]
            moving = [i for i in pending if jobs[i].state not in ENDED and not stuck[i]]
            is_blocked = not pending or len(moving) < len(pending)
            stuck[index] = is_blocked and not any(jobs[i].policy in _RELEASING for i in moving)
    return stuck


def _served_queues(record: Record, scenario: Json | None) -> set[str]:
    """The queues whose jobs workers take, or may take once the run goes on."""
    entries = scenario["workers"] if scenario else []
    actions = scenario["actions"] if scenario else []
    # If the scenario lists no workers, the user's code makes them, and may start one at any time.
    may_revive = not entries or any(
        action["call"] in _REVIVING_CALLS
        and ("when" in action or action.get("at", 0) > record.end_time)
        for action in actions
    )
    able = {
        worker.queue_key
        for worker in record.workers
        if may_revive or worker.status in ("running", "not started")
    }
    able |= {
        f"{entry.get('opts', {}).get('prefix', 'bull')}:{entry['queueName']}"
        for entry in entries
        if may_revive or "autoscale" in entry
    }
    paused = {hold.queue_key for hold in record.holds if hold.end is None}
    return able if may_revive else able - paused

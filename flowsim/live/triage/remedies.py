"""Tries the remedy for a cause on a simulated copy of one flow. The server is only read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.live.capture import read_replay
from flowsim.live.live_server import reading
from flowsim.live.reader import LiveJob, is_lost, parents_among
from flowsim.live.replay import FlowReplay, prefix_option
from flowsim.live.translation import is_failed_by_a_child, is_usable_id
from flowsim.live.triage.problem import Problem
from flowsim.results.result import Result
from flowsim.scenario.running import run
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped
from flowsim.support.times import UNITS, YEAR

_NEW_WORKER = ("no-worker", "lazy-failure", "crashed-worker", "workers-stopped", "frozen-worker")
_RESTART = ("hung-processor", "queue-full")
_RETRY = ("failed-child", "failed-again", "ignored-option")
_KINDS = ("lost-child", "paused-queue", *_RETRY, *_NEW_WORKER, *_RESTART)


class RemedyTrial(NamedTuple):
    remedy: str  # what was done, in words
    result: Result
    # How the copy differs from the real flow when no remedy is applied, if it does.
    mismatch: str | None


def try_remedy(url: str, problem: Problem) -> RemedyTrial:
    """Simulates a copy of the problem's oldest flow, first as it is and then with the remedy."""
    if problem.kind not in _KINDS or not problem.roots:
        raise InputError(f"there is no remedy to try for {problem.kind}. {problem.remedy}")
    with reading(url) as server:
        jobs, replay = read_replay(server, *problem.roots[0], ages=False)
        lost = [job for job in jobs if is_lost(job)] if problem.kind == "lost-child" else []
        if parents_among(lost) or not all(is_usable_id(job.id) for job in lost):
            raise InputError(f"the lost child cannot be added again. {problem.remedy}")
    scenario = {k: v for k, v in replay.scenario.items() if k not in ("until", "expect")}
    if problem.kind in _RESTART:
        scenario["behaviors"] = [*scenario["behaviors"], *_hangs(problem, jobs, replay)]
    mismatch = _mismatch(problem, jobs, replay, scenario)
    done = _apply(problem, jobs, replay, scenario)
    return RemedyTrial(done, run(scenario, progress=False), mismatch)


def _hangs(problem: Problem, jobs: Sequence[LiveJob], replay: FlowReplay) -> Iterator[Json]:
    """Behaviors that make the first run of each of the queue's active jobs last for years."""
    for job in jobs:
        if job.state == "active" and job.queue.title == problem.queue:
            yield {"match": replay.match(job), "for": replay.moment + 1, "duration": 10 * YEAR}


def _mismatch(
    problem: Problem, jobs: Sequence[LiveJob], replay: FlowReplay, scenario: Json
) -> str | None:
    """Runs the copy for a day without the remedy. Says how it differs from the real flow."""
    if replay.differing:
        return f"it leaves '{clipped(replay.differing[0].id)}' in another state than was seen"
    record = run({**scenario, "until": replay.moment + UNITS["d"]}, progress=False).record
    states = {f"{row.queue_key}:{row.id}": row.state for row in record.jobs}
    for job in jobs:
        if (job.queue.title, job.id) == (problem.queue, problem.example):
            state = states[job.queue.base + replay.ids[job]]
            if state == job.state and state != "completed":
                return None
            return f"'{clipped(job.id)}' becomes {state} in it without the remedy"
    return f"it does not have '{clipped(problem.example or '')}'"


def _apply(problem: Problem, jobs: Sequence[LiveJob], replay: FlowReplay, scenario: Json) -> str:
    """Adds the remedy to the scenario, and returns it in words."""
    at, actions = replay.moment + 1, scenario["actions"]
    if problem.kind in _RETRY:
        actions += _retries(jobs, replay, at)
        return "retrying the failed jobs, which then succeed"
    if problem.kind == "lost-child":
        for parent in jobs:
            adopted = {"parent": {"id": replay.ids[parent], "queue": parent.queue.key}}
            for job in filter(is_lost, parent.children):
                node = {"name": "added again", "queueName": job.queue.name, "at": at}
                opts = {"jobId": replay.ids[job], **adopted}
                scenario["flows"].append({**node, **prefix_option(job.queue), "opts": opts})
        return "adding the lost children again"
    queue = next((job.queue for job in jobs if job.queue.title == problem.queue), None)
    if queue is None:
        raise InputError("the flow has changed since it was read. Run the triage again.")
    target, title = {"at": at, "queue": queue.name} | prefix_option(queue), clipped(queue.title)
    if problem.kind == "paused-queue":
        actions.append({**target, "call": "resume"})
        return f"resuming queue '{title}'"
    if problem.kind == "queue-full" and queue.seen.setting("concurrency") == 0:
        actions.append({**target, "call": "setGlobalConcurrency", "args": [1]})
        return f"raising the global concurrency of queue '{title}'"
    scenario["workers"].append({"queueName": queue.name, "at": at, "opts": prefix_option(queue)})
    if problem.kind in _NEW_WORKER:
        return f"starting a worker on queue '{title}'"
    actions.append({"at": at, "worker": f"{queue.title}-worker", "call": "crash"})
    return f"restarting the workers of queue '{title}', whose jobs then succeed"


def _retries(jobs: Sequence[LiveJob], replay: FlowReplay, at: int) -> list[Json]:
    """The actions that retry the failed children, each after any child that made it fail."""
    calls: list[Json] = []
    blocked = [job for job in jobs if job.state == "waiting-children"]
    failed = [c for job in blocked for c in job.children if c.listed_in == "dependencies"]
    for job in failed:  # grows as it goes
        if job.state != "failed":
            continue
        call = {"job": replay.ids[job], "queue": job.queue.name, "call": "retry"}
        if is_failed_by_a_child(job):
            fatal = [c for c in job.children if c.policy == "failParentOnFailure"]
            failed += (fatal := [child for child in fatal if child.state == "failed"])
            if fatal:
                when = {"job": replay.ids[fatal[-1]], "queue": fatal[-1].queue.name}
                calls.append({"when": {**when, "becomes": "completed"}, **call})
                continue
        calls.append({"at": at, **call})
    return calls

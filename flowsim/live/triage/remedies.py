"""Tries the remedy for a cause on a simulated copy of one flow. The server is only read."""

from collections.abc import Sequence

from flowsim.client.codec import Json
from flowsim.live.capture import read_replay
from flowsim.live.live_server import reading
from flowsim.live.reader import LiveJob, is_lost
from flowsim.live.replay import FlowReplay, prefix_option
from flowsim.live.translation import is_failed_by_a_child
from flowsim.live.triage.problem import Problem
from flowsim.results.result import Result
from flowsim.scenario.running import run
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped

_NEW_WORKER = ("no-worker", "lazy-failure", "crashed-worker", "workers-stopped")
_RESTART = ("hung-processor", "queue-full")
_KINDS = ("failed-child", "failed-again", "lost-child", "paused-queue", *_NEW_WORKER, *_RESTART)


def try_remedy(url: str, problem: Problem) -> tuple[str, Result]:
    """Simulates a remedy on a copy of the oldest flow. Returns what was done, and the result."""
    if problem.kind not in _KINDS or not problem.roots:
        raise InputError(f"there is no remedy to try for {problem.kind}. {problem.remedy}")
    with reading(url) as server:
        jobs, replay = read_replay(server, *problem.roots[0], ages=False)
    scenario = {k: v for k, v in replay.scenario.items() if k not in ("until", "expect")}
    done = _apply(problem, jobs, replay, scenario)
    return done, run(scenario, progress=False)


def _apply(problem: Problem, jobs: Sequence[LiveJob], replay: FlowReplay, scenario: Json) -> str:
    """Adds the remedy to the scenario, and returns it in words."""
    at, actions = replay.moment + 1, scenario["actions"]
    if problem.kind in ("failed-child", "failed-again"):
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
    if queue.seen.setting("concurrency") == 0:
        actions.append({**target, "call": "removeGlobalConcurrency"})
        return f"removing the global concurrency of queue '{title}'"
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

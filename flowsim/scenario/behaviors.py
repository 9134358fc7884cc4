"""Plays a scenario's `behaviors` in place of processors."""

import re
from collections.abc import Callable, Sequence
from fnmatch import translate

from flowsim.client.adding import add_flows
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.tracker import JobTrace
from flowsim.errors import BullMQError, UnrecoverableError, WaitingChildrenError
from flowsim.scenario.calls import record_call
from flowsim.scenario.copies import expand
from flowsim.scenario.expectations import is_glob
from flowsim.simulation.attempt import Attempt, Work
from flowsim.simulation.world import World

_DEFAULT_FAILURE = "simulated failure"


class Error(Exception):
    """What a behavior fails with, named like Node's in a job's stacktrace."""


def _glob(pattern: str | None) -> Callable[[str], object]:
    if pattern is None:
        return lambda _text: True
    # A name such as `[red]` also matches itself.
    return re.compile(f"{translate(pattern)}|{re.escape(pattern)}\\Z").match


class Behaviors:
    def __init__(self, world: World, behaviors: Sequence[Json]) -> None:
        self._world = world
        self._behaviors = behaviors
        self._have_added: set[tuple[int, int]] = set()
        # There may be a behavior for each job, so those without a glob are found by lookup.
        self._exact: dict[tuple[str | None, ...], int] = {}
        self._globs: list[tuple[int, list[Callable[[str], object]]]] = []
        for position, behavior in enumerate(behaviors):
            match = behavior.get("match", {})
            patterns = match.get("name"), match.get("queueName"), match.get("jobId")
            if any(pattern and is_glob(pattern) for pattern in patterns):
                self._globs.append((position, [_glob(pattern) for pattern in patterns]))
            else:
                self._exact.setdefault(patterns, position)
        self._shapes = sorted({tuple(part is not None for part in key) for key in self._exact})

    def work(self, processor: Work | None) -> Work:
        """What a worker does with a job. A processor takes the place of `returns`."""
        otherwise = processor or Attempt.complete
        if not self._behaviors:
            return otherwise

        def start(attempt: Attempt) -> None:
            job = attempt.job
            behavior = self._match(attempt.lease.job)
            if behavior is None:
                return otherwise(attempt)
            for name in behavior.get("calls", ()):
                record_call(self._world, job.id, name, getattr(job, name))
            duration = behavior.get("duration", 0)
            return attempt.after(duration, lambda _: self._end(attempt, behavior, processor))

        return start

    def _match(self, job: JobTrace) -> Json | None:
        name, queue, job_id = job.name, job.queue.name, job.id
        first = len(self._behaviors)
        for by_name, by_queue, by_id in self._shapes:
            key = name if by_name else None, queue if by_queue else None, job_id if by_id else None
            first = min(first, self._exact.get(key, first))
        for position, (fits_name, fits_queue, fits_id) in self._globs:
            if position > first:
                break
            if fits_name(name) and fits_queue(queue) and fits_id(job_id):
                return self._behaviors[position]
        return self._behaviors[first] if first < len(self._behaviors) else None

    def _end(self, attempt: Attempt, behavior: Json, processor: Work | None) -> None:
        if "addChildren" in behavior:
            try:
                self._add_children(attempt, behavior["addChildren"])
                parked = attempt.job.moveToWaitingChildren(attempt.lease.token)
            except BullMQError as error:
                return attempt.fail(error)
            if parked:
                return attempt.fail(WaitingChildrenError())
        if _fails(attempt, behavior):
            kind = UnrecoverableError if behavior.get("unrecoverable") else Error
            return attempt.fail(kind(behavior.get("fail", _DEFAULT_FAILURE)))
        return processor(attempt) if processor else attempt.complete(behavior.get("returns"))

    def _add_children(self, attempt: Attempt, templates: list[Json]) -> None:
        job = attempt.lease.job
        if (job.index, job.lives) in self._have_added:
            return
        self._have_added.add((job.index, job.lives))
        parent = {"id": job.id, "queue": attempt.job.queueQualifiedName}
        adopted = [
            {**node, "opts": {**node.get("opts", {}), "parent": parent}} for node in templates
        ]
        add_flows(self._world.connection, DEFAULT_PREFIX, expand(adopted), {})


def _fails(attempt: Attempt, behavior: Json) -> bool:
    if not (
        behavior.keys() & {"fail", "failAttempts", "failRate"} or behavior.get("unrecoverable")
    ):
        return False
    if "failAttempts" in behavior and attempt.job.attemptsMade >= behavior["failAttempts"]:
        return False
    return "failRate" not in behavior or bool(attempt.draw("failure") < behavior["failRate"])

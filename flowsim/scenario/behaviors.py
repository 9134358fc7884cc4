"""Plays a scenario's `behaviors` in place of processors."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from flowsim.client.adding import add_flows
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.job import Job
from flowsim.errors import BullMQError, UnrecoverableError, WaitingChildrenError
from flowsim.globs import glob, is_glob
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.world import World
from flowsim.recording.recorder import JobTrace
from flowsim.scenario.calls import record_call
from flowsim.scenario.copies import expand
from flowsim.timing.chance import draw_for_start, quantile

DEFAULT_FAILURE = "simulated failure"
_ROUND_TRIP = object()


class Error(Exception):
    """What a behavior fails with, named like Node's in a job's stacktrace."""


class Behaviors:
    def __init__(self, behaviors: Sequence[Json]) -> None:
        self._behaviors = behaviors
        self._have_added: set[tuple[int, int]] = set()
        # There may be a behavior for each job, so those without a glob are found by lookup.
        self._exact: dict[tuple[str | None, ...], int] = {}
        self._globs: list[tuple[int, list[Callable[[str], object]]]] = []
        for position, behavior in enumerate(behaviors):
            match = behavior.get("match", {})
            patterns = match.get("name"), match.get("queueName"), match.get("jobId")
            if any(pattern and is_glob(pattern) for pattern in patterns):
                self._globs.append((position, [glob("*" if p is None else p) for p in patterns]))
            else:
                self._exact.setdefault(patterns, position)
        self._shapes = sorted({tuple(part is not None for part in key) for key in self._exact})

    def work(self, world: World, processor: Work | None) -> Work:
        """What a worker does with a job. A processor takes the place of `returns`."""
        otherwise = processor or Attempt.complete
        if not self._behaviors:
            return otherwise

        def start(attempt: Attempt) -> None:
            behavior = self.match(attempt.lease.job.name, attempt.job.queueName, attempt.job.id)
            if behavior is None:
                otherwise(attempt)
            else:
                _follow(self._play(world, attempt, behavior, processor), attempt)

        return start

    async def before_app_job(self, seed: int, job: JobTrace, attempts_made: int) -> None:
        """The time that a behavior adds to an application's processor, and its failure."""
        from bullmq import UnrecoverableError as OfficialUnrecoverableError

        behavior = self.match(job.name, job.queue.name, job.id) or {}
        draw = partial(draw_for_start, seed, job.key, job.starts)
        if duration := behavior.get("duration"):
            time = duration if isinstance(duration, int) else quantile(duration, draw("duration"))
            await asyncio.sleep(time / 1000)
        if _fails(behavior, lambda: attempts_made, draw):
            kind = OfficialUnrecoverableError if behavior.get("unrecoverable") else Error
            raise kind(behavior.get("fail", DEFAULT_FAILURE))

    def match(self, name: str, queue: str, job_id: str) -> Json | None:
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

    def _play(
        self, world: World, attempt: Attempt, behavior: Json, processor: Work | None
    ) -> Iterator[Any]:
        """Yields each wait: a duration, or _ROUND_TRIP."""
        job, trace = attempt.job, attempt.lease.job
        for name in behavior.get("calls", ()):
            yield _ROUND_TRIP
            record_call(world, job.id, name, getattr(job, name))
        if "duration" in behavior:
            yield behavior["duration"]
        if "addChildren" in behavior:
            if (trace.index, trace.lives) not in self._have_added:
                yield _ROUND_TRIP
                self._have_added.add((trace.index, trace.lives))
                self._add_children(world, job, behavior["addChildren"])
            yield _ROUND_TRIP
            try:
                if job.moveToWaitingChildren(attempt.lease.token):
                    raise WaitingChildrenError
            except (BullMQError, WaitingChildrenError) as error:
                attempt.fail(error)
                return
        if _fails(behavior, lambda: job.attemptsMade, attempt.draw):
            kind = UnrecoverableError if behavior.get("unrecoverable") else Error
            attempt.fail(kind(behavior.get("fail", DEFAULT_FAILURE)))
        elif processor:
            processor(attempt)
        else:
            attempt.complete(behavior.get("returns"))

    def _add_children(self, world: World, job: Job, templates: list[Json]) -> None:
        parent = {"id": job.id, "queue": job.queueQualifiedName}
        adopted = [
            {**node, "opts": {**node.get("opts", {}), "parent": parent}} for node in templates
        ]
        add_flows(world.connection, DEFAULT_PREFIX, expand(adopted), {})


def _follow(waits: Iterator[Any], attempt: Attempt) -> None:
    wait = next(waits, None)
    if wait is _ROUND_TRIP:
        attempt.after_round_trip(partial(_follow, waits))
    elif wait is not None:
        attempt.after(wait, partial(_follow, waits))


def may_fail(behavior: Json) -> bool:
    given = behavior.keys() & {"fail", "failAttempts", "failRate"}
    return bool(given or behavior.get("unrecoverable"))


def _fails(behavior: Json, attempts_made: Callable[[], int], draw: Callable[[str], float]) -> bool:
    if not may_fail(behavior):
        return False
    if "failAttempts" in behavior and attempts_made() >= behavior["failAttempts"]:
        return False
    return "failRate" not in behavior or bool(draw("failure") < behavior["failRate"])

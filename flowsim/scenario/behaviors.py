"""Plays a scenario's `behaviors` in place of processors."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

from flowsim.client.backoff import is_async
from flowsim.client.codec import Json
from flowsim.hosts.attempts import Injection
from flowsim.hosts.failures import Error
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.model.processors import Processor, processor_work
from flowsim.hosts.world import World
from flowsim.record.traces import JobTrace
from flowsim.scenario.clients import Client
from flowsim.scenario.copies import expand
from flowsim.scenario.timeouts import TimeLeft, giving_up, timed_out
from flowsim.support.errors import UnrecoverableError
from flowsim.support.globs import glob, is_glob
from flowsim.timing.chance import draw_for_start, quantile

DEFAULT_FAILURE = "simulated failure"
_FAILURE_KEYS = {"fail", "failAttempts", "failRate", "poisonRate", "unrecoverable"}


def _patterns(behavior: Json) -> tuple[str | None, ...]:
    match = behavior.get("match", {})
    return match.get("name"), match.get("queueName"), match.get("jobId")


def _globs(behavior: Json) -> list[Callable[[str], object]]:
    return [glob("*" if pattern is None else pattern) for pattern in _patterns(behavior)]


def _has_window(behavior: Json) -> bool:
    return "at" in behavior or "for" in behavior


class _Windows:
    """The behaviors with `at` or `for`, which change a job's usual behavior for a time."""

    def __init__(self, behaviors: Sequence[Json]) -> None:
        self._all = [
            (each.get("at", 0), each.get("at", 0) + each.get("for", inf), _globs(each), each)
            for each in reversed(behaviors)  # so that the first in the file is applied last
        ]
        self._edges = sorted({edge for window in self._all for edge in window[:2]})
        self._edges_passed = 0
        self._open: list[tuple[int, float, list[Callable[[str], object]], Json]] = []

    def apply(
        self, usual: Json | None, time: int, name: str, queue: str, job_id: str
    ) -> Json | None:
        if (passed := bisect_right(self._edges, time)) != self._edges_passed:
            self._edges_passed = passed
            self._open = [window for window in self._all if window[0] <= time < window[1]]
        for _, _, (fits_name, fits_queue, fits_id), changes in self._open:
            if fits_name(name) and fits_queue(queue) and fits_id(job_id):
                # A window's `fail` means always, even if the usual behavior has a `failRate`.
                replaced = _FAILURE_KEYS if _FAILURE_KEYS & changes.keys() else ()
                usual = {k: v for k, v in (usual or {}).items() if k not in replaced} | changes
        return usual


class Behaviors:
    """Finds the behavior for a job, and acts it out."""

    def __init__(self, behaviors: Sequence[Json]) -> None:
        self._is_empty = not behaviors
        self._has_timeouts = any("timeout" in each for each in behaviors)
        self._windows = _Windows(list(filter(_has_window, behaviors)))
        self._behaviors = behaviors = [each for each in behaviors if not _has_window(each)]
        self._time_left: TimeLeft = {}
        # The jobs that have added their children, by index and by how often the id has been used.
        self._have_added: set[tuple[int, int]] = set()
        # There may be a behavior for each job, so those without a glob are found by lookup.
        self._exact: dict[tuple[str | None, ...], int] = {}
        self._globs: list[tuple[int, list[Callable[[str], object]]]] = []
        for position, behavior in enumerate(behaviors):
            patterns = _patterns(behavior)
            if any(pattern and is_glob(pattern) for pattern in patterns):
                self._globs.append((position, _globs(behavior)))
            else:
                self._exact.setdefault(patterns, position)
        # The combinations of name, queueName and jobId that the exact matches give.
        self._shapes = sorted({tuple(part is not None for part in key) for key in self._exact})

    def work(self, world: World, client: Client, function: Processor | None) -> Work:
        """What a worker does with a job. A processor takes the place of `returns`."""
        is_timed = self._has_timeouts and function is not None and is_async(function)
        if is_timed:
            function = giving_up(function, self._time_left)
        processor = None if function is None else processor_work(function)
        otherwise = processor or Attempt.complete
        if self._is_empty:
            return otherwise

        def start(attempt: Attempt) -> None:
            job = attempt.lease.job.name, attempt.job.queueName, attempt.job.id
            behavior = self._windows.apply(self.match(*job), world.clock.now, *job)
            if behavior is None:
                otherwise(attempt)
            else:
                _follow(self._play(client, attempt, behavior, processor, is_timed), attempt)

        return start

    def injection(self, world: World, job: JobTrace, attempts_made: int) -> Injection:
        """The time that a behavior adds to an application's processor, and its failure."""
        names = job.name, job.queue.name, job.id
        behavior = self._windows.apply(self.match(*names), world.clock.now, *names) or {}
        draw = partial(draw_for_start, world.seed, job.key, job.starts)
        time = _duration(behavior, draw) if behavior.get("duration") else 0
        if not _fails(behavior, lambda: attempts_made, world.seed, job.key, job.starts):
            return Injection(time)
        is_unrecoverable = bool(behavior.get("unrecoverable"))
        return Injection(time, behavior.get("fail", DEFAULT_FAILURE), is_unrecoverable)

    def match(self, name: str, queue: str, job_id: str) -> Json | None:
        """The job's usual behavior, outside any window."""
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
        self,
        client: Client,
        attempt: Attempt,
        behavior: Json,
        processor: Work | None,
        is_timed: bool,
    ) -> Iterator[Any]:
        """Acts out one attempt. It yields each wait: a duration, or a call of the client."""
        job, trace = attempt.job, attempt.lease.job
        for name in behavior.get("calls", ()):
            yield partial(client.call_own_job, name)
        duration, timeout = _duration(behavior, attempt.draw), behavior.get("timeout")
        if timeout is not None and duration > timeout:
            yield timeout
            attempt.fail(timed_out(timeout))
            return
        if "duration" in behavior:
            yield duration
        if "addChildren" in behavior:
            if (trace.index, trace.lives) not in self._have_added:
                children = _adopted(attempt, behavior["addChildren"])
                yield partial(client.add_children, children)
                self._have_added.add((trace.index, trace.lives))
            yield client.wait_for_children
        seed = attempt.worker.connection.seed
        if _fails(behavior, lambda: job.attemptsMade, seed, trace.key, attempt.lease.start):
            kind = UnrecoverableError if behavior.get("unrecoverable") else Error
            attempt.fail(kind(behavior.get("fail", DEFAULT_FAILURE)))
        elif processor:
            if is_timed and timeout is not None:
                self._time_left[attempt.lease.token] = timeout - duration, timeout
            processor(attempt)
        else:
            attempt.complete(behavior.get("returns"))


def _adopted(attempt: Attempt, templates: list[Json]) -> list[Json]:
    """The FlowJobs of `addChildren`, with the running job as their parent."""
    parent = {"id": attempt.job.id, "queue": attempt.job.queueQualifiedName}
    children = expand(templates, attempt.draw)
    return [{**node, "opts": {**node.get("opts", {}), "parent": parent}} for node in children]


def _duration(behavior: Json, draw: Callable[[str], float]) -> int:
    duration = behavior.get("duration", 0)
    return duration if isinstance(duration, int) else quantile(duration, draw("duration"))


def _follow(waits: Iterator[Any], attempt: Attempt) -> None:
    """Takes the next step of `_play`, and arranges to be called again when that is over."""
    wait = next(waits, None)
    if isinstance(wait, int):
        attempt.after(wait, partial(_follow, waits))
    elif wait is not None:
        wait(attempt, partial(_follow, waits))


def may_fail(behavior: Json) -> bool:
    is_given = any(key in behavior for key in ("fail", "failAttempts", "failRate", "poisonRate"))
    return is_given or bool(behavior.get("unrecoverable"))


def _fails(
    behavior: Json, attempts_made: Callable[[], int], seed: int, key: str, start: int
) -> bool:
    if not may_fail(behavior):
        return False
    if "poisonRate" in behavior:
        if draw_for_start(seed, key, 0, "poison") < behavior["poisonRate"]:  # one draw for the job
            return True
        if not behavior.keys() & {"failAttempts", "failRate"}:
            return False
    if "failAttempts" in behavior and attempts_made() >= behavior["failAttempts"]:
        return False
    rate: float | None = behavior.get("failRate")
    return rate is None or draw_for_start(seed, key, start, "failure") < rate

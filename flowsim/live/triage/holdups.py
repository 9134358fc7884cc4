"""Finds jobs that wait for a reason that ends by itself, and backlogs that grow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil, sqrt

from flowsim.live.health import LONG_RUN, Health
from flowsim.live.live_server import PAGE
from flowsim.live.reader import JobReader, LiveJob
from flowsim.live.translation import counted, is_backing_off
from flowsim.live.triage.ancestry import Ancestry, with_roots
from flowsim.live.triage.problem import MOST_ROOTS, Problem
from flowsim.support.bullmq_constants import SCORES_PER_MILLISECOND
from flowsim.support.markup import clipped
from flowsim.support.times import UNITS, readable

_LONG_DELAY = 10 * UNITS["s"]
_MOST_DELAYED_TO_READ = 4 * PAGE
_SLICES = 4
_LEAST_GROWTH = 20


class Holdups:
    """Explains the waits in one queue that is not in trouble."""

    def __init__(self, reader: JobReader, ancestry: Ancestry, health: Health) -> None:
        self._reader, self._ancestry, self._health = reader, ancestry, health
        self._queue, self._look = health.queue, health.look
        self._title = f"queue '{clipped(health.queue.title)}'"

    def find(self) -> Iterator[Problem]:
        if self._look.ready:
            yield from self._held_back()
            yield from self._growth()
        yield from self._long_runs()
        yield from self._expired_locks()
        if self._look.counts["delayed"]:
            yield from self._delays()

    def _problem(
        self, kind: str, count: int, ids: Sequence[str], message: str, remedy: str
    ) -> Problem:
        jobs = self._read(ids[:MOST_ROOTS])
        self._ancestry.climb(dict.fromkeys(jobs))
        problem = Problem("waiting", kind, self._queue.title, count, message, remedy)
        return with_roots(problem, map(self._ancestry.root_of, jobs), self._look.time)

    def _read(self, ids: Sequence[str]) -> list[LiveJob]:
        jobs = [self._reader.job(self._queue.base + job_id) for job_id in ids]
        self._reader.read(job for job in jobs if not job.fields)
        return [job for job in jobs if job.fields]

    def _held_back(self) -> Iterator[Problem]:
        look, most = self._look, self._look.setting("concurrency")
        if self._health.is_rate_limited:
            kind, wait = "rate-limited", look.limiter_ttl
            why = f"The rate limit of {self._title} is spent for another {readable(wait)}."
            if not self._health.has_a_known_limit:
                why = (
                    f"Fewer jobs are active in {self._title} than before, and its workers' limiter"
                    f" has counted {counted(look.limiter_count, 'start')} in a window that ends in"
                    f" {readable(wait)}. Redis does not store the limit, so whether it is spent is"
                    " unknown."
                )
            if look.ready > look.limiter_count:
                windows = ceil(look.ready / look.limiter_count) - 1
                last = wait + windows * self._health.limiter_window
                why += f" At that rate the last job starts in {readable(last)}."
            if self._queue.connected == 0 and not self._health.has_worker:
                why += " No worker seems to be connected, though."
            remedy = "Wait, or raise the limit if what it protects can take more."
        elif most is not None and len(look.active) >= most:
            kind, wait = "global-concurrency", self._time_to_drain()
            why = f"As many jobs are active in {self._title} as its global concurrency of {most:,}."
            remedy = "Wait, or raise it with setGlobalConcurrency. More workers will not help."
        elif running := len(look.active) - len(look.lockless):
            kind, wait = "full-slots", self._time_to_drain()
            why = (
                f"Jobs wait in {self._title} behind {counted(running, 'running job')}. Redis does"
                " not store the workers' concurrency."
            )
            remedy = "Wait. If that many fill the slots, add workers or raise their concurrency."
        else:
            return
        if kind != "rate-limited" and wait:
            why += f" At the recent rate the last job starts in {readable(wait)}."
        problem = self._problem(kind, look.ready, self._queue.next_ids(MOST_ROOTS), why, remedy)
        problem.until = look.time + wait if wait else None
        yield problem

    def _time_to_drain(self) -> int:
        """How long the backlog takes to start at the recent rate, or 0 if that is not known."""
        starts = [event.time for event in self._queue.recent_events if event.kind == "active"]
        # The jobs that filled the slots started together, which says nothing of the rate.
        starts = starts[max(len(self._look.active) - 1, 0) :][-max(self._look.ready, 20) :]
        if len(starts) < 3:
            return 0
        return max(round(self._look.ready * (self._look.time - starts[0]) / (len(starts) - 1)), 1)

    def _growth(self) -> Iterator[Problem]:
        """Warns if the backlog grew in each quarter of the recent events, by more than chance."""
        events = [e for e in self._queue.recent_events if e.kind in ("waiting", "active")]
        if not events:
            return
        start = events[0].time
        span = max(self._look.time, events[-1].time) - start + 1
        growth: Counter[int] = Counter()
        for event in events:
            growth[(event.time - start) * _SLICES // span] += 1 if event.kind == "waiting" else -1
        total = min(growth.total(), self._look.ready)
        is_steady = all(growth[part] > 0 for part in range(_SLICES))
        if is_steady and total >= max(_LEAST_GROWTH, 3 * sqrt(len(events))):
            started = sum(event.kind == "active" for event in events)
            message = (
                f"The backlog of {self._title} only grows: in the last {readable(span)},"
                f" {len(events) - started:,} jobs became ready and {started:,} started."
            )
            remedy = "Add workers or raise the limit that holds them, or slow the producers down."
            ids = self._queue.next_ids(MOST_ROOTS)
            problem = self._problem("growing-backlog", self._look.ready, ids, message, remedy)
            problem.status = "warning"
            yield problem

    def _long_runs(self) -> Iterator[Problem]:
        look = self._look
        starts = sorted(
            (job.started_at, job_id)
            for job_id, job in look.active.items()
            if 0 < job.started_at < look.time - LONG_RUN
            and job.is_locked
            and job_id not in self._health.hung
        )
        if starts:
            age = readable(look.time - starts[0][0])
            message = f"Job '{clipped(starts[0][1])}' in {self._title} has been active for {age}."
            remedy = "If that is too long, give --hung-after to count such jobs as stuck."
            yield self._problem("long-run", len(starts), [i for _, i in starts], message, remedy)

    def _expired_locks(self) -> Iterator[Problem]:
        ids = [job_id for job_id in self._look.lockless if job_id not in self._health.hung]
        # They are read again, since a job that finished during the first look had no lock either.
        if not (ids := [j.id for j in self._read(ids) if j.state == "active" and not j.is_locked]):
            return
        message = (
            f"Job '{clipped(ids[0])}' in {self._title} is active, but its lock has expired. With"
            " BullMQ's defaults, any working worker of that queue takes it back within a minute."
        )
        remedy = "Run this again in a minute. If the job is still there, restart the workers."
        problem = self._problem("expired-lock", len(ids), ids, message, remedy)
        problem.status = "warning"
        yield problem

    def _delays(self) -> Iterator[Problem]:
        server, key = self._reader.server, self._queue.base + "delayed"
        soon = (self._look.time + _LONG_DELAY) * SCORES_PER_MILLISECOND
        first, total = server.ask("ZCOUNT", key, "-inf", soon), self._look.counts["delayed"]
        ids: list[str] = []
        for start in range(first, min(total, first + _MOST_DELAYED_TO_READ), PAGE):
            ids += server.ask("ZRANGE", key, start, start + PAGE - 1)
        # A job scheduler always has its next job here.
        jobs = [job for job in self._read(ids) if job.due and not job.id.startswith("repeat:")]
        for kind, remedy in (
            ("backoff", "Wait, or mend the error and promote the job."),
            ("delayed", "Wait, or promote the job."),
        ):
            group = [job for job in jobs if is_backing_off(job) == (kind == "backoff")]
            if not group:
                continue
            job, count = group[-1], len(group)
            wait = readable(max((job.due or 0) - self._look.time, 0))
            error = clipped(job.fields.get("failedReason", ""))
            why = f' failed with "{error}", and' if kind == "backoff" else ""
            message = f"Job '{clipped(job.id)}' in {self._title}{why} is due in {wait}."
            if total - first > len(ids):
                count = round(count * (total - first) / len(ids))
                message += f" The count is an estimate from the next {len(ids):,} that are due."
            problem = self._problem(kind, count, [each.id for each in group], message, remedy)
            problem.until = job.due
            yield problem

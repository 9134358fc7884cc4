"""Finds job schedulers, and repeatable jobs, that have no next job.

A worker adds a scheduler's next job when it starts the one before. So a scheduler with no
unfinished job never fires again.
"""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.live.health import BETWEEN_LOOKS
from flowsim.live.live_queues import LiveQueue
from flowsim.live.live_server import PAGE, pages
from flowsim.live.reader import read_json
from flowsim.live.triage.problem import Problem, Status
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_MOST_JOBS_TO_SEARCH = 100_000


class _Scheduler(NamedTuple):
    id: str
    due: int  # when its latest job was to start

    @property
    def job_id(self) -> str:
        """The id of that job. The repeatable jobs of BullMQ 4 have a checksum in theirs instead."""
        return f"repeat:{self.id}:{self.due}"


class Schedulers:
    """Takes a first look when it is made. `dead` takes a second."""

    def __init__(self, queues: Iterable[LiveQueue]) -> None:
        self._suspects: dict[LiveQueue, list[_Scheduler]] = {}
        for queue in queues:
            if queue.seen.counts["repeat"]:
                (pairs,) = queue.server.scan_all("ZSCAN", [queue.base + "repeat"])
                schedulers = sorted(_Scheduler(name, int(float(due))) for name, due in pairs)
                if suspects := _without_a_job(queue, schedulers):
                    self._suspects[queue] = suspects
        self._second_look_at = time.monotonic() + BETWEEN_LOOKS / 1000

    def dead(self) -> Iterator[Problem]:
        """Those that still have no job, have not moved on, and are not known to have ended."""
        if self._suspects:
            time.sleep(max(self._second_look_at - time.monotonic(), 0))
        for queue, suspects in self._suspects.items():
            suspects, now = _without_a_job(queue, suspects), queue.server.now()
            dues = queue.server.ask_all(("ZSCORE", queue.base + "repeat", s.id) for s in suspects)
            dead: list[_Scheduler] = []
            perhaps_ended: list[_Scheduler] = []
            unmoved = [each for each, due in zip(suspects, dues, strict=True) if due == each.due]
            for scheduler, settings in zip(unmoved, _settings(queue, unmoved), strict=True):
                if (has_ended := _has_ended(settings, scheduler.due, now)) is not True:
                    (perhaps_ended if has_ended is None else dead).append(scheduler)
            if dead:
                yield _problem(queue, dead, now, is_certain=True)
            if perhaps_ended:
                yield _problem(queue, perhaps_ended, now, is_certain=False)


def _without_a_job(queue: LiveQueue, schedulers: list[_Scheduler]) -> list[_Scheduler]:
    server, suspects = queue.server, list[_Scheduler]()
    for page in pages(schedulers):
        scores = server.ask("ZMSCORE", queue.base + "delayed", *(each.job_id for each in page))
        hashes = server.ask_all(("EXISTS", queue.base + each.job_id) for each in page)
        found = zip(page, scores, hashes, strict=True)
        suspects += (each for each, score, has_hash in found if score is None or not has_hash)
    if not suspects:
        return []
    if queue.seen.unfinished > _MOST_JOBS_TO_SEARCH:
        server.could_not_learn(
            f"Whether each scheduler of queue '{clipped(queue.title)}' has a next job, since the"
            " queue has too many jobs to search."
        )
        return []
    ids = [job_id for job_id in _unfinished_ids(queue) if job_id.startswith("repeat:")]
    owners = set(server.ask_all(("HGET", queue.base + job_id, "rjk") for job_id in ids))
    return [each for each in suspects if each.id not in owners]


def _unfinished_ids(queue: LiveQueue) -> Iterator[str]:
    """Reads the states in the order in which a job passes through them, so it misses none."""
    for state in ("delayed", "prioritized"):
        (pairs,) = queue.server.scan_all("ZSCAN", [queue.base + state])
        yield from (job_id for job_id, _ in pairs)
    for name in ("paused", "wait"):  # from the end at which jobs join, so none is skipped
        start = 0
        while page := queue.server.ask("LRANGE", queue.base + name, start, start + PAGE - 1):
            yield from page
            start += PAGE
    yield from queue.active_ids()


def _settings(queue: LiveQueue, schedulers: list[_Scheduler]) -> Iterator[Json | None]:
    """Each one's `count`, `limit` and `endDate`, from its own hash or else from its last job."""
    names, ask_all = ("ic", "limit", "endDate"), queue.server.ask_all
    own = ask_all(("HMGET", f"{queue.base}repeat:{each.id}", *names) for each in schedulers)
    jobs = ask_all(("HGET", queue.base + each.job_id, "opts") for each in schedulers)
    for (count, limit, end), opts in zip(own, jobs, strict=True):
        if opts and isinstance(repeat := read_json(opts).get("repeat"), dict):
            yield repeat
        elif count:
            yield {"count": count, "limit": limit, "endDate": end and int(float(end))}
        else:
            yield None


def _has_ended(settings: Json | None, due: int, now: int) -> bool | None:
    """Whether it stopped at its `limit` or `endDate`, or None if Redis does not show that."""
    if settings is None:
        return None
    limit, end = settings.get("limit"), settings.get("endDate")
    if limit and int(settings.get("count") or 0) >= int(limit):
        return True if due <= now else None
    if isinstance(end, int) and end <= now:
        return True
    return None if end else False


def _problem(queue: LiveQueue, found: list[_Scheduler], now: int, is_certain: bool) -> Problem:
    first = min(found, key=lambda each: each.due)
    ago = readable(abs(now - first.due))
    when = f"was due {ago} ago" if first.due <= now else f"is due in {ago}"
    message = (
        f"Scheduler '{clipped(first.id)}' of queue '{clipped(queue.title)}' has no next job, so it"
        f" will not fire again. Its latest run {when}."
    )
    if len(found) > 1:
        message += f" ({len(found):,} schedulers like this.)"
    remedy = "Add it again, with the same call that made it."
    if is_certain:
        message += " It has not reached a limit or an endDate, and why its job is gone is unknown."
    else:
        message += " Redis does not show whether it has simply reached its limit or endDate."
        remedy = "If it should go on, add it again with the call that made it. If not, remove it."
    status: Status = "stuck" if is_certain else "warning"
    return Problem(status, "dead-scheduler", queue.title, 0, message, remedy)

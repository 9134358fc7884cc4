"""Lists the faults to try on a run, the most promising first.

A fault is put at a point: a moment at which a job changed state, or users' code began or ended a
wait.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from flowsim.client.codec import from_json
from flowsim.hosts.waits import Point, Wait
from flowsim.record.format import JobRow, Record
from flowsim.results.folding import stem
from flowsim.search.faults import NO_JOB, FaultKind, InjectedFault, Target, Variation, Vary
from flowsim.search.grouping import JobGroup
from flowsim.search.places import Adds, Place, outside_processors, own_adds, places_of, target_of
from flowsim.search.ranking import in_turns
from flowsim.support.bullmq_constants import STALL_DEFAULTS
from flowsim.support.globs import glob
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT, FINISHING, IN_CODE, RETURNING

_MOST_PARTIAL_FAILURES = 3  # how many values of N are tried for "fails its first N attempts"
_MOST_ATTEMPTS_TO_FAIL_LATE = 100  # since a scenario needs an action for each
_FIRST_ROUNDS = 3  # of a loop, which are tried along with its last round
# Long enough for a Redis call to give up, but too short for the job to lose its lock and run again.
_SHORT_OUTAGE = 10_000
_IDLE_AFTER = 3000  # how long no job has run when an outage hits idle workers
_NO_WAIT = Wait("other", ())
_ERRORS: tuple[FaultKind, ...] = ("late failure", "refusal", "hang")
_REDIS_TROUBLES: tuple[FaultKind, ...] = ("restart", "failover", "full memory")
_LOSSES: tuple[FaultKind, ...] = ("lossy failover", "wipe")


class Faults(NamedTuple):
    """The faults that could be added to one run."""

    main: list[InjectedFault]
    # The faults in the middle rounds of a loop. They are tried last, and never in pairs.
    repeats: list[InjectedFault]
    left_out: list[str]  # the effects at which faults cannot be carried out, and why


class Roles(NamedTuple):
    """What a search may do to each application."""

    # A script adds its jobs again whenever it starts, so it is crashed only between two adds.
    scripts: Collection[str] = ()
    services: Collection[str] = ()  # each may be hit anywhere


@dataclass
class Candidates:
    """Makes the faults that a search may try, within the limits that the user gave."""

    groups: Sequence[JobGroup]
    vary: Collection[Vary]
    may_fail: Sequence[str]
    longest: int  # a duration with which a job outlasts all others
    roles: Roles
    by_name: bool
    has_real_clients: bool

    @cached_property
    def _group_of(self) -> dict[Target, JobGroup]:
        return {job: group for group in self.groups for job in group.members}

    def members(self, job: Target) -> list[Target]:
        """The jobs that are equivalent to this one, including itself."""
        return self._group_of[job].members if job in self._group_of else [job]

    def signature(self, fault: InjectedFault) -> object:
        """A key that is equal for the same fault on equivalent jobs, or in any round of a loop."""
        job = fault.job
        who = self.members(job)[0] if job in self._group_of else (stem(job.name), job.queue)
        amount = fault.amount if fault.varied_by == "failures" else fault.amount == _SHORT_OUTAGE
        return fault.kind, who, fault.process, fault.moment, fault.wait, amount

    def after(self, done: InjectedFault | None, record: Record, points: Sequence[Point]) -> Faults:
        """The faults that could be added to a run, which had the fault `done` or none."""
        places = places_of(points, self.by_name)
        first = 0  # the position of the first point after `done`, since a second fault comes later
        if done is not None and not done.is_behavior:
            first = next((place.position + 1 for place in places if place.has(done)), len(places))
        adds = own_adds(places, self.roles.scripts)
        faults = [
            *_producer_crashes(adds, first),
            *self._of_jobs(done, record, places, first, adds),
        ]
        left_out = []
        long_time = max(_times_to_lose_a_lock(record).values(), default=0) + 1000
        for place in outside_processors(places[first:]):
            process, wait = place.point.process, place.point.wait
            if process in self.roles.services:
                faults += self._at_wait(place, max(long_time, _SHORT_OUTAGE), may_fail=True)
            elif process in self.roles.scripts and wait and wait.medium != "add":
                left_out.append(
                    f"what {process} does outside its processors, since it adds its jobs again"
                    " whenever it starts"
                )
        if self.has_real_clients:
            faults += _outages_while_idle(places, first, long_time)
        faults = [fault for fault in dict.fromkeys(faults) if fault.varied_by in self.vary]
        possible = list(filter(_is_possible, faults))
        if len(possible) < len(faults):
            left_out.append(
                "crashes and freezes at a raw socket, in a script that also adds the jobs. Give the"
                " producer a --node of its own"
            )
        main, repeats = self._without_repeats(possible)
        return Faults(in_turns(main), repeats, list(dict.fromkeys(left_out)))

    def _of_jobs(
        self,
        done: InjectedFault | None,
        record: Record,
        places: Sequence[Place],
        first: int,
        adds: Adds,
    ) -> Iterator[InjectedFault]:
        jobs = self._chosen_jobs(record, done)
        own: dict[int, list[Place]] = defaultdict(list)
        for place in places:
            if (trace := place.point.job) is not None and trace.index in jobs:
                own[trace.index].append(place)
        lock_times = _times_to_lose_a_lock(record)
        for index, job in jobs.items():
            row = record.jobs[index]
            # A behavior changes the points of a run. So it always comes first in a pair with a
            # fault at a point, unless its job exists only because of that fault.
            if done is None or done.is_behavior or job not in self._group_of:
                for fault in self._behaviors(job, row):
                    if done is None or (fault.kind, job) != (done.kind, done.job):
                        yield fault
            long_time = lock_times.get(row.queue_key, 0) + _first_run_time(own[index]) + 1000
            faults = self._at_moments(job, row, own[index], first, long_time)
            if any(place.point.process in adds for place in own[index]):
                workers = sum(worker.queue_key == row.queue_key for worker in record.workers)
                faults = _sparing_the_process(faults, has_another_worker=workers > 1)
            yield from faults

    def _chosen_jobs(self, record: Record, done: InjectedFault | None) -> dict[int, Target]:
        """The jobs to put faults on, by index.

        They are the first of each group, a second one from the group that `done` hit, and one of
        each kind of job that only this run has.
        """
        wanted = {group.members[0] for group in self.groups}
        wanted.update(self.members(done.job)[:2] if done else ())
        chosen, new_sorts = {}, set()
        for index, row in enumerate(record.jobs):
            job = target_of(row, self.by_name)
            if job in wanted:
                chosen[index] = job
            elif job not in self._group_of and (stem(job.name), job.queue) not in new_sorts:
                new_sorts.add((stem(job.name), job.queue))  # it was added only after a fault
                chosen[index] = job
        return chosen

    def _is_fallible(self, job: Target, row: JobRow) -> bool:
        if job in self._group_of:
            return self._group_of[job].may_fail
        if not self.may_fail:
            return row.parent is not None
        return any(fits(row.id) or fits(row.name) for fits in map(glob, self.may_fail))

    def may_get_errors(self, row: JobRow) -> bool:
        """Whether its calls may be made to fail. By default any job's may, if it can be retried."""
        is_fallible = self._is_fallible(target_of(row, self.by_name), row)
        return is_fallible or (not self.may_fail and row.attempts_made < _attempts(row))

    def _behaviors(self, job: Target, row: JobRow) -> Iterator[InjectedFault]:
        """The faults that hold for a whole run: the job fails, or takes another time."""
        if self._is_fallible(job, row):
            counts = range(1, _attempts(row))
            for count in dict.fromkeys([0, *counts[: _MOST_PARTIAL_FAILURES - 1], *counts[-1:]]):
                yield InjectedFault("failure", job, count)
        yield InjectedFault("duration", job, self.longest)
        if job in self._group_of and self._group_of[job].has_duration:
            yield InjectedFault("duration", job, 0)

    def _at_moments(
        self, job: Target, row: JobRow, places: Sequence[Place], first: int, long_time: int
    ) -> Iterator[InjectedFault]:
        """The faults at a job's points, from position `first` on.

        `long_time` is how long a freeze or an outage must last for the job to lose its lock.
        """
        attempts, may_fail = _attempts(row), self.may_get_errors(row)
        has_code = any(place.point.moment in IN_CODE for place in places)
        last_wait, is_active = None, False
        for place in places:
            moment, wait = place.point.moment, place.point.wait
            crash, freeze = place.fault("crash"), place.fault("freeze", long_time)
            faults: list[InjectedFault] = []
            if wait is not None:
                faults, last_wait = self._at_wait(place, long_time, may_fail), wait
            elif moment == "active":
                faults = [crash] if has_code else [crash, freeze]
                faults += [place.fault(kind, _SHORT_OUTAGE) for kind in _LOSSES]
                last_wait, is_active = _NO_WAIT if has_code else None, True
            elif moment == RETURNING:
                faults = [place.fault("late failure", 1)] if may_fail else []
                is_first = self._is_fallible(job, row) and place.nth == 1
                if is_first and 1 < attempts <= _MOST_ATTEMPTS_TO_FAIL_LATE:
                    faults.append(place.fault("late failure", attempts))
            elif moment == FINISHING:
                faults = [crash, place.fault("outage", long_time), *self._troubles(place)]
                faults += [freeze] if has_code else []
            elif is_active:  # the worker has just let go of the job, and may have fetched the next
                faults, is_active = [crash, place.fault("lossy failover", _SHORT_OUTAGE)], False
            for fault in faults if place.position >= first else ():
                if place.point.process in self.roles.services and fault.kind in ("crash", "freeze"):
                    fault = fault._replace(process=place.point.process or "")
                yield fault._replace(wait=last_wait) if fault.is_after_the_work else fault

    def _at_wait(self, place: Place, long_time: int, may_fail: bool) -> list[InjectedFault]:
        """The faults as a wait begins or ends. A crash before a read is the same as one after."""
        wait, is_of_job = place.point.wait, place.job != NO_JOB
        assert wait is not None
        faults = []
        if place.point.moment == AFTER_WAIT:
            faults.append(place.fault("crash"))
            faults += [place.fault("freeze", long_time)] if is_of_job else []
            faults += [place.fault("late failure", 1)] if wait.kind != "other" else []
            if wait.medium == "add":
                faults += [place.fault(kind, _SHORT_OUTAGE) for kind in _LOSSES]
        else:
            faults += [place.fault("shutdown")] if place.point.handles_sigterm else []
            faults += [place.fault("hang")] if wait.medium == "http" else []
        if place.point.moment == BEFORE_WAIT and wait.kind == "write":
            faults.append(place.fault("crash"))
            faults += [place.fault("refusal")] if wait.medium not in ("", "socket") else []
            is_for_redis = wait.medium in ("add", "redis")
            if is_of_job or is_for_redis:
                faults += [place.fault("outage", time) for time in (_SHORT_OUTAGE, long_time)]
            faults += self._troubles(place) if is_for_redis else []
        return [fault for fault in faults if may_fail or fault.kind not in _ERRORS]

    def _troubles(self, place: Place) -> list[InjectedFault]:
        """Redis's restart, failover and full memory. Only a real client tells them from outages."""
        kinds = _REDIS_TROUBLES if self.has_real_clients else ()
        return [place.fault(kind, _SHORT_OUTAGE) for kind in kinds]

    def _without_repeats(
        self, faults: list[InjectedFault]
    ) -> tuple[list[InjectedFault], list[InjectedFault]]:
        """Sets apart the middle rounds of each loop, which seldom differ from the others."""
        keys = [
            (self.signature(fault), fault.kind == "producer crash" or fault.job) for fault in faults
        ]
        totals, seen = Counter(keys), Counter[object]()
        main: list[InjectedFault] = []
        repeats: list[InjectedFault] = []
        for key, fault in zip(keys, faults, strict=True):
            seen[key] += 1
            (repeats if _FIRST_ROUNDS < seen[key] < totals[key] else main).append(fault)
        return main, repeats

    def at_random(
        self, harmless: Sequence[InjectedFault], most_faults: int, seed: int, keeps_seed: bool
    ) -> Iterator[Variation]:
        """Endless random mixes of faults that did no harm alone, on any of the equivalent jobs."""
        chance = random.Random(seed)
        while harmless or "order" in self.vary:
            faults: dict[object, InjectedFault] = {}  # one of a kind for each job
            for _ in range(chance.randint(0, most_faults) if harmless else 0):
                fault = chance.choice(harmless)
                if fault.kind != "producer crash":
                    fault = fault._replace(job=chance.choice(self.members(fault.job)))
                if fault.kind == "duration":
                    fault = fault._replace(amount=chance.randint(0, self.longest))
                elif fault.is_slow and fault.amount:
                    fault = fault._replace(amount=chance.randint(1, fault.amount))
                faults.setdefault((fault.varied_by, fault.job), fault)
            shuffle = chance.randrange(10**6) if "order" in self.vary else None
            reseeds = "durations" in self.vary and not (faults and keeps_seed)
            new_seed = chance.randrange(10**6) if reseeds else None
            yield Variation(tuple(faults.values()), shuffle, new_seed)


def _sparing_the_process(
    faults: Iterable[InjectedFault], has_another_worker: bool
) -> Iterator[InjectedFault]:
    """Turns crashes and freezes of a process into those of one attempt.

    This is for a Node script that both adds jobs and runs them. Restarting it would add them again.
    """
    for fault in faults:
        if fault.kind == "crash" or (fault.kind == "freeze" and has_another_worker):
            if fault.wait is not None:
                moment = RETURNING if fault.moment == FINISHING else fault.moment
                yield fault._replace(moment=moment, spares_process=True)
        else:
            yield fault._replace(spares_process=fault.kind == "shutdown")


def _is_possible(fault: InjectedFault) -> bool:
    """False for a fault on one attempt that only a whole process can take."""
    is_at_socket = fault.is_at_wait and fault.wait and fault.wait.medium == "socket"
    return not (fault.spares_process and (is_at_socket or fault.kind == "shutdown"))


def _producer_crashes(adds: Adds, first: int) -> Iterator[InjectedFault]:
    """A crash of a script after each of its adds but the last."""
    for script, its_adds in adds.items():
        for place, _ in pairwise(its_adds.values()):
            if place.position >= first:
                yield place.fault("producer crash")._replace(process=script)


def _outages_while_idle(
    places: Sequence[Place], first: int, long_time: int
) -> Iterator[InjectedFault]:
    """Outages in each span in which the workers wait for a job that is still to come."""
    active, idle_since = set[object](), 0
    for position, _, _, (job, moment, time, *_) in places:
        if job is None or moment in (*IN_CODE, FINISHING):
            continue
        if moment == "active":
            if not active and time > idle_since + _IDLE_AFTER and position >= first:
                for duration in (_SHORT_OUTAGE, max(long_time, _SHORT_OUTAGE)):
                    yield InjectedFault("outage", NO_JOB, duration, time=idle_since + _IDLE_AFTER)
            active.add(job)
        elif job in active:
            active.remove(job)
            idle_since = time


def _first_run_time(places: Sequence[Place]) -> int:
    """How long a job's first attempt ran."""
    times = [place.point.time for place in places if place.point.moment in ("active", FINISHING)]
    return times[1] - times[0] if len(times) > 1 else 0


def _attempts(row: JobRow) -> int:
    return int(from_json(row.options).get("attempts") or 1)


def _times_to_lose_a_lock(record: Record) -> dict[str, int]:
    """By queue, how long it takes until a lock has expired and two stalled checks have seen it."""
    times: dict[str, int] = {}
    for queue, text in {(worker.queue_key, worker.options) for worker in record.workers}:
        options = from_json(text)
        lock, check = (
            int(options.get(key, STALL_DEFAULTS[key]))
            for key in ("lockDuration", "stalledInterval")
        )
        times[queue] = max(times.get(queue, 0), lock + 2 * check)
    return times

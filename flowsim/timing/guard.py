"""Tells a run that only repeats itself from one that is merely long, without a wall clock."""

import json
from typing import Final

from flowsim.record.recorder import Recorder
from flowsim.record.traces import JobTrace
from flowsim.store.raw import to_text
from flowsim.timing.clock import Clock

# The guard has four limits, and `patience` scales each.
#
# The first is on how many starts of jobs are allowed while no job finishes for the first time. It
# is kept in units of work. A processor's wake-up counts 1, a start counts _START, and a start of a
# job that has had _MANY_STARTS counts _LATE_START.
_IDLE_STARTS: Final = 100_000
_IDLE_STARTS_PER_OPEN_JOB: Final = 100
_START: Final = 10
_LATE_START: Final = 50
_MANY_STARTS: Final = 100
_CHECK_EVERY: Final = 10_000

# The second is on the jobs that users' code adds. Each counts as its generation. The jobs that the
# run was given are generation 0, those that their processors add are generation 1, and so on. So a
# wide fan-out passes, and endless recursion is caught early.
_OFFSPRING: Final = 1_000_000
_OFFSPRING_PER_GIVEN_JOB: Final = 100
_HEAVIEST_GENERATION: Final = 25
# The generation of the jobs that an application adds outside processors. It may add about 250,000.
APPLICATIONS_GENERATION: Final = 4

# The third is on code outside processors. It is reviewed after this much effort, where a callback
# counts as 1. The run is stopped if no job moved meanwhile and no older timer is still to fire.
_EFFORT_PER_REVIEW: Final = 100_000
_REVIEWS_IN_ONE_INSTANT: Final = 10
_LONG_WAITS: Final = 100  # long timers that may fire with no effect, while other code polls

# The fourth is on jobs that repeat with no end. They are reviewed after this many starts, and go on
# only while a timer from before the last review is still to fire, since that may remove them.
_REPEATS_PER_REVIEW: Final = 200
_MOST_REVIEWS_OF_REPEATS: Final = 100


class Guard:
    """Stops the clock, and gives a `verdict`, when users' code runs on and gets nowhere."""

    def __init__(self, recorder: Recorder, clock: Clock, patience: float) -> None:
        self.verdict: str | None = None  # why the run was stopped
        # The host whose polling stopped the run, if nothing else was left to happen.
        self.polled_in_vain: str | None = None
        self.has_horizon = False  # it runs until a set time, so passing time is progress
        self._recorder = recorder
        self._clock = clock
        self._patience = patience
        self._latest: JobTrace | None = None
        self._jobs_seen = 0
        self._given_jobs = 0
        self._offspring = 0
        self._work = 0  # by processors
        self._next_check = 0
        self._work_at_progress = 0
        self._finished = 0
        self._effort = 0  # by other code
        self._last_review: tuple[int, int, int, int] = (-1, 0, 0, 0)
        self._reviews_in_instant = 0
        self._awaited = -1.0  # the serial number of the oldest timer at the last review
        self._long_waits = 0
        self._repeats = 0
        self._reviews_of_repeats = 0
        self._repeats_reviewed_at = 0  # a timer's serial number

    def reset(self) -> None:
        self.verdict = self.polled_in_vain = None
        self._offspring = self._effort = self._long_waits = self._repeats = 0
        self._last_review = -1, 0, 0, 0
        self.note_progress()

    def stop(self, verdict: str) -> None:
        self.verdict = verdict
        self._clock.stop()

    def ask_for_horizon(self, reason: str) -> None:
        """Stop a run that would go on for ever, unless it has been told when to end."""
        if not self.has_horizon:
            self.stop(f"{reason}, so say when to stop, with `until` in a scenario or with --until")

    def count_if_repeated(self, job: JobTrace, application: str | None = None) -> None:
        """Count a job's start, if a scheduler with no `limit` and no `endDate` made the job."""
        if self.has_horizon or not job.id.startswith("repeat:"):
            return
        repeat = json.loads(to_text(job.options)).get("repeat")
        if not repeat or repeat.get("limit") or repeat.get("endDate"):
            return
        if not self._repeats:
            self._repeats_reviewed_at, self._reviews_of_repeats = next(self._clock.env.numbers), 0
        self._repeats += 1
        if self._repeats < (self._reviews_of_repeats + 1) * _REPEATS_PER_REVIEW * self._patience:
            return
        is_awaited = self._clock.oldest_waiting() < self._repeats_reviewed_at
        self._repeats_reviewed_at = next(self._clock.env.numbers)
        self._reviews_of_repeats += 1
        if not is_awaited or self._reviews_of_repeats >= _MOST_REVIEWS_OF_REPEATS:
            owner = application or f"queue {job.queue.name!r}"
            self.ask_for_horizon(f"{owner} has repeatable jobs or schedulers")

    def note_progress(self) -> None:
        self._finished = self._recorder.finished_jobs
        self._work_at_progress = self._work

    def job_started(self, job: JobTrace) -> None:
        self._latest = job
        self._add_work(_LATE_START if job.starts > _MANY_STARTS else _START)

    def processor_woke(self) -> None:
        self._add_work(1)

    def code_woke(self, effort: int = 1, host: str | None = None) -> None:
        """Count a step outside processors: of an application, a callback or a SimPy process."""
        if not self._effort:
            self._begin_review()
        self._effort += effort
        if len(self._recorder.jobs) > self._jobs_seen:
            self._check_offspring()
        if self._effort > self._patience * _EFFORT_PER_REVIEW:
            self._effort = 0
            self._review(host)

    def _add_work(self, amount: int) -> None:
        self._work += amount
        recorder = self._recorder
        if len(recorder.jobs) > self._jobs_seen:
            self._check_offspring()
        if self._work < self._next_check:
            return
        self._next_check = self._work + _CHECK_EVERY
        if recorder.finished_jobs != self._finished:
            self.note_progress()
        open_jobs = len(recorder.jobs) - recorder.finished_jobs
        allowed = _START * (_IDLE_STARTS + _IDLE_STARTS_PER_OPEN_JOB * open_jobs)
        if self._work - self._work_at_progress > self._patience * allowed:
            job = self._latest
            latest = f"; the latest was {job.id!r}, on start {job.starts:,}" if job else ""
            self.stop(f"processors ran again and again, and no job finished{latest}")

    def _check_offspring(self) -> None:
        jobs = self._recorder.jobs
        for job in jobs[self._jobs_seen :]:
            self._offspring += min(job.generation, _HEAVIEST_GENERATION)
            self._given_jobs += 0 if job.generation else 1
        self._jobs_seen = len(jobs)
        allowed = _OFFSPRING + _OFFSPRING_PER_GIVEN_JOB * self._given_jobs
        if self._offspring > self._patience * allowed:
            self.stop(
                f"jobs keep adding jobs: {len(jobs) - self._given_jobs:,} so far, the latest named"
                f" {jobs[-1].name!r}, in generation {jobs[-1].generation:,}"
            )

    def _begin_review(self) -> None:
        clock = self._clock
        moves = len(self._recorder.transitions)
        self._last_review = moves, self._work, clock.now, next(clock.env.numbers)

    def _review(self, host: str | None) -> None:
        moves, work, time, first_timer = self._last_review
        who = "the application" if host else "a callback or a SimPy process"
        if moves != len(self._recorder.transitions) or work != self._work:
            self._reviews_in_instant = self._long_waits = 0
        elif time == self._clock.now:
            self._reviews_in_instant += 1
            if self._reviews_in_instant >= _REVIEWS_IN_ONE_INSTANT:
                self.stop(f"{who} keeps running without letting time pass")
        elif not self.has_horizon:
            self._reviews_in_instant = 0
            # A timer that was set before this review began may still make something happen.
            oldest = self._clock.oldest_waiting()
            self._long_waits += 0 if oldest == self._awaited else 1
            self._awaited = oldest
            if oldest > first_timer or self._long_waits > _LONG_WAITS:
                self.stop(f"{who} keeps waking, and no job moves")
                self.polled_in_vain = host if self._recorder.jobs else None

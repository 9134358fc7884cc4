"""Tells a run that would never end from one that is merely long, without a wall clock."""

from flowsim.recording.recorder import JobTrace, Recorder

# Starts and async wake-ups that may pass without any job finishing for the first time.
_IDLE_STEPS = 100_000
_IDLE_STEPS_PER_OPEN_JOB = 100
_MANY_ATTEMPTS = 100
_EXTRA_STEPS_PER_LATE_ATTEMPT = 4  # a failure costs several times what a wake-up does

# Jobs that processors may add. One that descends from a long line of them counts for more,
# so a wide fan-out passes while recursion is caught early.
_OFFSPRING = 1_000_000
_OFFSPRING_PER_GIVEN_JOB = 100
_HEAVIEST_GENERATION = 25

_CHECK_EVERY = 1024


class Guard:
    def __init__(self, recorder: Recorder, patience: float) -> None:
        self._recorder = recorder
        self._patience = patience
        self._steps = 0
        self._latest: JobTrace | None = None
        self._jobs_seen = 0
        self._given_jobs = 0
        self.reset()

    def reset(self) -> None:
        self.verdict: str | None = None
        self._offspring = 0
        self.note_progress()

    def note_progress(self) -> None:
        self._finished = self._recorder.finished_jobs
        self._progress_at = self._steps

    def step(self, job: JobTrace | None) -> None:
        self._latest = job or self._latest
        self._steps += 1
        if job is not None and job.attempts_made > _MANY_ATTEMPTS:
            self._progress_at -= _EXTRA_STEPS_PER_LATE_ATTEMPT
        if not self._steps % _CHECK_EVERY or len(self._recorder.jobs) > self._jobs_seen:
            self._check()

    def _check(self) -> None:
        recorder = self._recorder
        for job in recorder.jobs[self._jobs_seen :]:
            self._offspring += min(job.generation, _HEAVIEST_GENERATION)
            self._given_jobs += not job.generation
        self._jobs_seen = len(recorder.jobs)
        if recorder.finished_jobs != self._finished:
            self.note_progress()
        idle_steps = self._steps - self._progress_at
        open_jobs = len(recorder.jobs) - recorder.finished_jobs
        if idle_steps > self._patience * (_IDLE_STEPS + _IDLE_STEPS_PER_OPEN_JOB * open_jobs):
            latest = self._latest
            self.verdict = "processors ran again and again, and no job finished" + (
                f"; the latest was {latest.id!r}, on start {latest.starts:,}" if latest else ""
            )
        elif self._offspring > self._patience * (
            _OFFSPRING + _OFFSPRING_PER_GIVEN_JOB * self._given_jobs
        ):
            newest = recorder.jobs[-1]
            self.verdict = (
                f"jobs keep adding jobs: {len(recorder.jobs) - self._given_jobs:,} so far, the"
                f" latest named {newest.name!r}, in generation {newest.generation:,}"
            )

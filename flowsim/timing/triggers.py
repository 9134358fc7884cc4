"""Calls an action when a job reaches a state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from flowsim.client.options import State
from flowsim.globs import glob
from flowsim.recording.recorder import JobTrace, Recorder
from flowsim.timing.clock import Clock

# Not a state: the processor has returned or raised, and Redis has not been told yet.
FINISHING = "finishing"

Moment = Literal[State, "removed", "finishing"]


@dataclass(eq=False)
class _Trigger:
    fits_job: Callable[[str], object]
    fits_parent: Callable[[str], object] | None
    queue: str | None
    left: int | None
    after: int
    action: Callable[[JobTrace], object]

    def fits(self, job: JobTrace) -> bool:
        if self.queue not in (None, job.queue.name):
            return False
        return bool(self.fits_job(job.id) or self.fits_job(job.name))


class Triggers:
    def __init__(self, clock: Clock, recorder: Recorder) -> None:
        self._clock = clock
        self._recorder = recorder
        self.watches_finishing = False
        self._by_state: dict[str, list[_Trigger]] = {}

    def add(
        self,
        action: Callable[[JobTrace], object],
        becomes: str,
        job: str = "*",
        parent: str | None = None,
        queue: str | None = None,
        nth: int | None = 1,
        after: int = 0,
    ) -> None:
        """Act the `nth` time, or else each time, that a fitting job enters the state."""
        trigger = _Trigger(glob(job), glob(parent) if parent else None, queue, nth, after, action)
        self._by_state.setdefault(becomes, []).append(trigger)
        self._recorder.on_move = self.notice
        self.watches_finishing |= becomes == FINISHING

    def notice(self, job: JobTrace, state: str) -> None:
        for trigger in self._by_state.get(state, ()):
            if trigger.fits(job):
                # A new job's parent is known only once its script has returned.
                self._clock.next(partial(self._count, trigger, job, state))

    def _count(self, trigger: _Trigger, job: JobTrace, state: str) -> None:
        if (fits := trigger.fits_parent) and not (
            job.parent and (fits(job.parent.id) or fits(job.parent.name))
        ):
            return
        if trigger.left is not None:
            trigger.left -= 1
            if trigger.left:
                return
            self._by_state[state].remove(trigger)
        if trigger.after:
            self._clock.after(trigger.after, partial(trigger.action, job))
        else:
            trigger.action(job)

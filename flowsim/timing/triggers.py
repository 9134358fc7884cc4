"""Calls an action when a job reaches a state."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from flowsim.globs import glob
from flowsim.record import State
from flowsim.recording.recorder import Recorder
from flowsim.recording.traces import JobTrace
from flowsim.selector import References
from flowsim.timing.clock import Clock

# Not a state: the processor has returned or raised, and Redis has not been told yet.
FINISHING = "finishing"
# Moments in a processor's own code. It has begun to wait, and its call has not taken effect:
BEFORE_WAIT = "before-wait"
# The timer has ended or the call has taken effect, and the code has not gone on yet:
AFTER_WAIT = "after-wait"
# It has done all its work, and is about to hand back a value:
RETURNING = "returning"
IN_CODE = (BEFORE_WAIT, AFTER_WAIT, RETURNING)

Moment = Literal[State, "removed", "finishing", "before-wait", "after-wait", "returning"]


@dataclass(eq=False)
class _Trigger:
    fits_parent: Callable[[str], object] | None
    queue: str | None
    left: int | None
    after: int
    action: Callable[[JobTrace], object]


class Triggers:
    def __init__(self, clock: Clock, recorder: Recorder) -> None:
        self._clock = clock
        self._recorder = recorder
        self.watches_finishing = self.watches_waits = False
        self._listener: Callable[[JobTrace, str], None] | None = None
        self._by_state: dict[str, References[_Trigger]] = defaultdict(References)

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
        trigger = _Trigger(glob(parent) if parent else None, queue, nth, after, action)
        self._by_state[becomes].add(job, trigger)
        self._recorder.on_move = self.notice
        self.watches_finishing |= becomes == FINISHING
        self.watches_waits |= becomes in IN_CODE

    def listen(self, listener: Callable[[JobTrace, str], None]) -> None:
        """Hear of every change of state and every wait."""
        self._listener, self.watches_waits = listener, True
        self._recorder.on_move = self.notice

    def notice(self, job: JobTrace, state: str, at_once: bool = False) -> bool:
        """Returns whether any trigger went off."""
        if self._listener is not None:
            self._listener(job, state)
        if state not in self._by_state:
            return False
        went_off = False
        for trigger in self._by_state[state].fitting(job.id, job.name):
            if trigger.left == 0 or trigger.queue not in (None, job.queue.name):
                continue
            parent, fits = job.parent, trigger.fits_parent
            if fits and not (parent and (fits(parent.id) or fits(parent.name))):
                continue
            if trigger.left is not None:
                trigger.left -= 1
            if trigger.left:
                continue
            went_off = True
            if at_once:
                self._act(trigger, job)
            else:  # the script that moved the job is still running
                self._clock.next(partial(self._act, trigger, job))
        return went_off

    def _act(self, trigger: _Trigger, job: JobTrace) -> None:
        if trigger.after:
            self._clock.after(trigger.after, partial(trigger.action, job))
        else:
            trigger.action(job)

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

Moment = Literal[State, "removed", "finishing"]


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
        self.watches_finishing = False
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

    def notice(self, job: JobTrace, state: str) -> None:
        if state not in self._by_state:
            return
        for trigger in self._by_state[state].fitting(job.id, job.name):
            if trigger.left == 0 or trigger.queue not in (None, job.queue.name):
                continue
            parent, fits = job.parent, trigger.fits_parent
            if fits and not (parent and (fits(parent.id) or fits(parent.name))):
                continue
            if trigger.left is not None:
                trigger.left -= 1
            if not trigger.left:  # the script that moved the job is still running
                self._clock.next(partial(self._act, trigger, job))

    def _act(self, trigger: _Trigger, job: JobTrace) -> None:
        if trigger.after:
            self._clock.after(trigger.after, partial(trigger.action, job))
        else:
            trigger.action(job)

"""Calls an action when a job reaches a state."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from flowsim.record.format import State
from flowsim.record.recorder import Recorder
from flowsim.record.selector import References
from flowsim.record.traces import JobTrace
from flowsim.timing.clock import Clock

# Not a state: the processor has returned or raised, and Redis has not been told yet.
FINISHING = "finishing"
# Three moments in a processor's own code. It has begun to wait, and its call has had no effect yet:
BEFORE_WAIT = "before-wait"
# The timer has ended or the call has taken effect, and the code has not gone on yet:
AFTER_WAIT = "after-wait"
# It has done all its work, and is about to hand back a value:
RETURNING = "returning"
IN_CODE = (BEFORE_WAIT, AFTER_WAIT, RETURNING)

Moment = Literal[State, "removed", "finishing", "before-wait", "after-wait", "returning"]


class _Trigger(NamedTuple):
    number: int  # those that go off together act in the order in which they were added
    after: int
    action: Callable[[JobTrace], object]


class _Counter:
    """Counts the moves that fit one description, for all the triggers that share it."""

    def __init__(self) -> None:
        self._moves = 0
        self._waiting: dict[int | None, list[_Trigger]] = defaultdict(list)

    def add(self, trigger: _Trigger, nth: int | None) -> None:
        self._waiting[None if nth is None else self._moves + nth].append(trigger)

    def count(self) -> list[_Trigger]:
        """Count one more move, and return the triggers that it sets off."""
        self._moves += 1
        return [*self._waiting.pop(self._moves, ()), *self._waiting.get(None, ())]


class _ByParent:
    """The counters for one job pattern, by the pattern that the job's parent must fit."""

    def __init__(self) -> None:
        self.any_parent = _Counter()
        self.some_parent = References(_Counter)

    def fitting(self, parent: JobTrace | None) -> list[_Counter]:
        named = self.some_parent.fitting(parent.id, parent.name) if parent else ()
        return [self.any_parent, *named]


class Triggers:
    def __init__(self, clock: Clock, recorder: Recorder) -> None:
        self._clock = clock
        self._recorder = recorder
        self.watches_finishing = self.watches_waits = False
        self._listener: Callable[[JobTrace, str], None] | None = None
        # Indexed by state, queue, job and parent, so that more triggers do not slow a move.
        self._by_state: dict[str, dict[str | None, References[_ByParent]]] = {}
        self._numbers = count()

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
        by_job = self._by_state.setdefault(becomes, {}).setdefault(queue, References(_ByParent))
        counter = by_job[job].some_parent[parent] if parent else by_job[job].any_parent
        counter.add(_Trigger(next(self._numbers), after, action), nth)
        self._recorder.on_move = self.notice
        self.watches_finishing |= becomes == FINISHING
        self.watches_waits |= becomes in IN_CODE

    def watch_waits(self) -> None:
        """Have hosts follow the waits of processors, so that a fault can hit one attempt."""
        self.watches_waits = True

    def listen(self, listener: Callable[[JobTrace, str], None]) -> None:
        """Call `listener` at every change of a job's state, and at every wait of a processor."""
        self._listener, self.watches_waits = listener, True
        self._recorder.on_move = self.notice

    def notice(self, job: JobTrace, state: str, at_once: bool = False) -> bool:
        """Set off the triggers that fit this job and moment, and return whether any did."""
        if self._listener is not None:
            self._listener(job, state)
        if state not in self._by_state:
            return False
        by_queue = self._by_state[state]
        set_off = [
            trigger
            for queue in (None, job.queue.name)
            if queue in by_queue
            for by_parent in by_queue[queue].fitting(job.id, job.name)
            for counter in by_parent.fitting(job.parent)
            for trigger in counter.count()
        ]
        for trigger in sorted(set_off):
            if at_once:
                self._act(trigger, job)
            else:  # the script that moved the job is still running
                self._clock.next(partial(self._act, trigger, job))
        return bool(set_off)

    def _act(self, trigger: _Trigger, job: JobTrace) -> None:
        if trigger.after:
            self._clock.after(trigger.after, partial(trigger.action, job))
        else:
            trigger.action(job)

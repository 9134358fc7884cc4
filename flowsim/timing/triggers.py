"""Calls an action when a job reaches a state, or users' code reaches a point."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple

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
    action: Callable[[Any], object]  # it gets the job, or None outside processors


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
        self._outside_jobs: dict[tuple[str, str], _Counter] = {}  # by host and moment
        self._numbers = count()
        # The `code` of each trigger that has one and has not gone off, by the trigger's number.
        self.unreached: dict[int, str] = {}

    def add(
        self,
        action: Callable[[Any], object],
        becomes: str,
        job: str = "*",
        parent: str | None = None,
        queue: str | None = None,
        nth: int | None = 1,
        after: int = 0,
        code: str = "",
        worker: str | None = None,
    ) -> None:
        """Act the `nth` time, or else each time, that a fitting job enters the state.

        With `code`, only the waits that it names count. With `worker`, the waits are those of that
        host outside its processors.
        """
        moment = _with_code(becomes, code)
        if worker is not None:
            counter = self._outside_jobs.setdefault((worker, moment), _Counter())
        else:
            by_job = self._by_state.setdefault(moment, {}).setdefault(queue, References(_ByParent))
            counter = by_job[job].some_parent[parent] if parent else by_job[job].any_parent
        number = next(self._numbers)
        counter.add(_Trigger(number, after, action), nth)
        if code:
            self.unreached[number] = code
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

    def notice(self, job: JobTrace, state: str, at_once: bool = False, code: str = "") -> bool:
        """Set off the triggers that fit this job and moment, and return whether any did."""
        if self._listener is not None:
            self._listener(job, state)
        if not code and state not in self._by_state:
            return False
        counters = self._counters_for(job, state)
        if code:
            counters += self._counters_for(job, _with_code(state, code))
        return self._set_off(counters, job, at_once)

    def notice_outside(self, host: str, moment: str, code: str) -> bool:
        """As `notice`, for a wait of a host outside its processors."""
        keys = dict.fromkeys([(host, moment), (host, _with_code(moment, code))])
        counters = [self._outside_jobs[key] for key in keys if key in self._outside_jobs]
        return self._set_off(counters, None, False)

    def _counters_for(self, job: JobTrace, moment: str) -> list[_Counter]:
        by_queue = self._by_state.get(moment, {})
        return [
            counter
            for queue in (None, job.queue.name)
            if queue in by_queue
            for by_parent in by_queue[queue].fitting(job.id, job.name)
            for counter in by_parent.fitting(job.parent)
        ]

    def _set_off(self, counters: list[_Counter], job: JobTrace | None, at_once: bool) -> bool:
        set_off = [trigger for counter in counters for trigger in counter.count()]
        for trigger in sorted(set_off):
            self.unreached.pop(trigger.number, None)
            if at_once:
                self._act(trigger, job)
            else:  # the script that moved the job is still running
                self._clock.next(partial(self._act, trigger, job))
        return bool(set_off)

    def _act(self, trigger: _Trigger, job: JobTrace | None) -> None:
        if trigger.after:
            self._clock.after(trigger.after, partial(trigger.action, job))
        else:
            trigger.action(job)


def _with_code(moment: str, code: str) -> str:
    return f"{moment} {code}" if code else moment

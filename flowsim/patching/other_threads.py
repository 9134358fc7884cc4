"""Threads that the run did not start, such as the workers of a pool made at import time.

They keep the real clocks. One counts as real work from when the run's code wakes it until it waits
again, and for as long as it holds a future or a lock that the run's code is waiting for.
"""

# ruff: noqa: SLF001

import sys
import threading
from collections import deque
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType

from flowsim.patching.awaited import waitables_near
from flowsim.patching.connections import RealThing
from flowsim.patching.threads import Threads
from flowsim.support.frames import module_of


class OtherThreads:
    def __init__(self, ours: Threads) -> None:
        self.requests: deque[Callable[[], object]] = deque()  # for the main thread to call
        self.awaited_locks: dict[object, RealThing] = {}  # on which threads of the run wait
        self._ours = ours
        # By thread, the lock that it was waiting on when it was woken, and its work.
        self._woken: dict[int, tuple[object, RealThing]] = {}

    @property
    def exist(self) -> bool:
        return threading.active_count() > 1 + self._ours.count

    @property
    def are_involved(self) -> bool:
        return bool(self.requests or self.awaited_locks or self._woken)

    def holdings(self) -> set[object]:
        """The futures and locks that these threads refer to, and so could complete or release."""
        frames = (frame for top in self._frames().values() for frame, _ in walk_stack(top))
        return waitables_near([value for frame in frames for value in frame.f_locals.values()])

    def note_wake_up(self, waiters: list[object]) -> bool:
        """Called as a Condition releases these locks. Returns whether that wakes one of them."""
        before = len(self._woken)
        for ident, frame in self._frames().items() if waiters and self.exist else ():
            if (waiter := _lock_awaited_in(frame)) in waiters:
                self._woken[ident] = waiter, RealThing("")
        return len(self._woken) > before

    def at_work(self) -> list[RealThing]:
        if self._woken:
            frames = self._frames()
            for ident, (waiter, _) in list(self._woken.items()):
                if ident not in frames or _lock_awaited_in(frames[ident]) not in (None, waiter):
                    del self._woken[ident]
        return [*(work for _, work in self._woken.values()), *self.awaited_locks.values()]

    def _frames(self) -> dict[int, FrameType]:
        ours = self._ours.idents
        return {ident: top for ident, top in sys._current_frames().items() if ident not in ours}


def _lock_awaited_in(top: FrameType) -> object:
    """The lock on which a thread waits, if it is in `Condition.wait`."""
    frame = next((f for f, _ in walk_stack(top) if not module_of(f).startswith("flowsim.")), top)
    is_waiting = frame.f_code is threading.Condition.wait.__code__
    return frame.f_locals.get("waiter") if is_waiting else None

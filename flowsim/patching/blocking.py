"""What happens while users' code blocks until a time, a lock or a reply.

One of the run's threads, or a plain processor, simply gives up its turn. Other code on the main
thread cannot, since that thread runs the clock. So it runs the other threads itself, counts the
time as spent, and stops the run on a deadlock.
"""

from collections.abc import Callable
from math import floor, inf

from flowsim.patching.connections import RealConnection, RealThing
from flowsim.patching.fibers import PlainCalls
from flowsim.patching.real_work import PythonWork
from flowsim.patching.run_thread import running_thread
from flowsim.support.frames import stack, users_place
from flowsim.support.patches import real_sleep, real_time

_MOST_SLEEPS = 1_000_000  # in one call of users' code, at a patience of 1
_SECONDS_FOR_EACH_LOOK = 0.0005
# A blocking call is checked for a deadlock this often. If its server cannot say whether the call
# waits for a lock, that is assumed after _SECONDS_FOR_A_CALL.
_SECONDS_BETWEEN_CHECKS = 2
_SECONDS_FOR_A_CALL = 30
_BLOCKS_EVERYTHING = (
    "No other code can run while async code or a callback blocks. Use an async client, or"
    " asyncio.to_thread."
)


def sleep(work: PythonWork, seconds: float) -> None:
    threads = work.threads
    until = threads.in_virtual_ms(max(seconds, 0))
    if (thread := running_thread()) is not None:
        thread.wait(None, until)
        return
    if until >= work.clock.now + 1 and work.plain_calls.can_wait:
        # The fraction of a millisecond is carried over, so that short sleeps add up exactly.
        work.plain_calls.wait(None, floor(until + 0.001))
        work.clock.blocked_for = max(until - work.clock.now, 0)
        return
    while threads.all and (
        threads.run_those_that_can() or threads.wake_next_early(until, even_a_fiber=False)
    ):
        _count_sleep(work)
    work.clock.blocked_for = until - work.clock.now
    _count_sleep(work)


def wait_until(
    work: PythonWork, awaited: object, condition: Callable[[], bool], seconds: float
) -> bool:
    """Waits up to this long for a lock, a queue or a thread. Returns whether `condition` held."""
    threads, others = work.threads, work.other_threads
    until = threads.in_virtual_ms(seconds)
    if (waiter := running_thread() or _plain_call_with_company(work)) is not None:
        if others.exist and awaited in others.holdings():
            others.awaited_locks[awaited] = RealThing("")
        try:
            return waiter.wait(condition, until)
        finally:
            others.awaited_locks.pop(awaited, None)
    deadline = real_time() + seconds
    while not condition():
        if threads.run_those_that_can():
            continue
        is_busy = threads.away or others.at_work()
        if not is_busy and threads.wake_next_early(until):
            _count_sleep(work)
        elif is_busy or others.exist:
            if real_time() >= deadline:
                return False
            real_sleep(_SECONDS_FOR_EACH_LOOK)
        elif seconds < inf:
            work.clock.blocked_for = until - work.clock.now
            return False
        else:
            work.outside.refuse("a lock that no thread can free", _BLOCKS_EVERYTHING)
    return True


def _plain_call_with_company(work: PythonWork) -> PlainCalls | None:
    """The running plain call, if another thread or fiber of the run might end its wait."""
    calls = work.plain_calls
    has_company = any(each is not calls.running_fiber for each in work.threads.all)
    return calls if has_company and calls.can_wait else None


def _count_sleep(work: PythonWork) -> None:
    work.clock.sleeps += 1
    if work.clock.sleeps > _MOST_SLEEPS * work.outside.patience:
        work.outside.refuse(
            "time.sleep in a loop that waits for other code",
            "No other code can run meanwhile, so make it async, and await asyncio.sleep. If the"
            " loop would end, raise `patience`.",
        )


class CallOnTheMainThread:
    """A blocking call that is waiting for its reply, and that holds up all async code."""

    def __init__(self, work: PythonWork, connection: RealConnection) -> None:
        self._work = work
        self._connection = connection
        self._began_at = self._checked_at = real_time()

    def keep_waiting(self) -> None:
        """Call this several times a second. It stops the run if the reply can never come."""
        work, connection = self._work, self._connection
        work.threads.run_those_that_can()
        if real_time() < self._checked_at + _SECONDS_BETWEEN_CHECKS:
            return
        self._checked_at = real_time()
        if not any(map(self._may_hold_a_lock, work.outside.connections.still_open())):
            return
        is_locked_out = connection.is_waiting_for_a_lock()
        is_overdue = self._checked_at > self._began_at + _SECONDS_FOR_A_CALL
        if not is_locked_out and not (is_locked_out is None and is_overdue):
            return
        if work.threads.wake_next_early(inf, even_a_daemon=False):
            return
        fact = "waits for a lock" if is_locked_out else f"got no reply in {_SECONDS_FOR_A_CALL} s"
        work.outside.stop(
            f"a blocking call to {connection.address}{users_place(stack())} {fact}, and other code"
            f" in this run has a connection there. {_BLOCKS_EVERYTHING}"
        )

    def _may_hold_a_lock(self, other: RealConnection) -> bool:
        is_to_the_same_server = other.address == self._connection.address
        return is_to_the_same_server and other is not self._connection and bool(other.user.owner)

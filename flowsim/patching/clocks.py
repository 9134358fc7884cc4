"""Python's clocks and sources of chance, as users' code sees them during a run."""

import os
import random
import time
import uuid
from functools import cache, partial
from types import SimpleNamespace

from flowsim.support.patches import Patches, assigned, unpatched
from flowsim.timing.clock import Clock

# A loop that watches the clock must end, so after the free reads each one takes virtual time. That
# starts at about a real read's cost, and doubles every two million reads. Five million take 3.4 s,
# and a loop that waits for an hour ends after 25 million.
_FREE_READS = 1000
_MILLISECONDS_PER_READ = 0.00025
_READS_PER_DOUBLING = 2_000_000

_STEADY_CLOCKS = {
    getattr(time, name)
    for name in dir(time)
    if name.startswith(("CLOCK_MONOTONIC", "CLOCK_BOOTTIME", "CLOCK_UPTIME"))
}
# The `uuid` module remembers the latest time that it has used, and never goes back from it.
_LATEST_UUID_TIMES = ("_last_timestamp", "_last_timestamp_v6", "_last_timestamp_v7")


class UsersClock:
    """The time that users' code reads, and the random bytes of its UUIDs."""

    def __init__(self, clock: Clock, seed: int) -> None:
        self.ids = random.Random(f"{seed} ids")
        self._clock = clock

    def now(self) -> float:
        """Milliseconds since the run began."""
        clock = self._clock
        clock.reads += 1
        if clock.reads > _FREE_READS:
            clock.blocked_for += _MILLISECONDS_PER_READ * 2 ** (clock.reads / _READS_PER_DOUBLING)
        return clock.now + clock.blocked_for

    def epoch_ms(self) -> float:
        return self._clock.epoch + self.now()

    def seconds(self) -> float:
        return self.now() / 1000

    def nanoseconds(self) -> int:
        return round(self.now() * 1_000_000)

    def clock_gettime_ns(self, clock_id: int) -> int:
        if clock_id in _STEADY_CLOCKS:
            return self.nanoseconds()
        if clock_id == time.CLOCK_REALTIME:
            return time.time_ns()
        with unpatched():
            return time.clock_gettime_ns(clock_id)


def _asctime(_clock: UsersClock, *moment: time.struct_time) -> str:
    local = moment or [time.localtime()]
    with unpatched():
        return time.asctime(*local)


def _ctime(clock: UsersClock, seconds: float | None = None) -> str:
    return _asctime(clock, time.localtime(seconds))


@cache
def clock_patches() -> Patches[UsersClock]:
    """Patches the monotonic clocks and UUIDs. `wall_clock` covers `time.time` and `datetime`."""
    patches = Patches[UsersClock]()
    for name in ("monotonic", "perf_counter"):
        patches.builtin(getattr(time, name), UsersClock.seconds)
        patches.builtin(getattr(time, f"{name}_ns"), UsersClock.nanoseconds)
    patches.builtin(time.asctime, _asctime)
    patches.builtin(time.ctime, _ctime)
    if hasattr(time, "clock_gettime"):
        patches.builtin(time.clock_gettime_ns, UsersClock.clock_gettime_ns)
        patches.builtin(time.clock_gettime, lambda ours, which: ours.clock_gettime_ns(which) / 1e9)

    # This reaches uuid4 however it was imported, and leaves `secrets` as it is.
    its_os = SimpleNamespace(**vars(os))
    patches.add(partial(assigned, uuid, "os", its_os))
    patches.attribute(its_os, "urandom", lambda ours, size: ours.ids.randbytes(size))
    patches.attribute(uuid, "getnode", lambda _ours: 1 << 40)  # the bit that marks a made-up one
    for name in filter(partial(hasattr, uuid), _LATEST_UUID_TIMES):
        patches.add(partial(assigned, uuid, name, None))
    return patches

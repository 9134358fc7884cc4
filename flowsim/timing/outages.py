"""The connection to Redis: its latency, its outages, and how clients reconnect."""

import asyncio
from math import exp

from flowsim.support.bullmq_constants import LONGEST_RETRY_GAP
from flowsim.support.errors import BullMQError
from flowsim.timing.clock import Clock, next_tick

_LEVELS_OFF = 10  # the number of the first retry that waits the longest gap
_MOST_RETRIES = 20  # ioredis's maxRetriesPerRequest, which BullMQ lifts only for blocking reads

GAVE_UP = (
    f"Reached the max retries per request limit (which is {_MOST_RETRIES})."
    ' Refer to "maxRetriesPerRequest" option for details.'
)


def _gap_before(retry: int) -> int:
    """The milliseconds before a retry, by BullMQ's default `retryStrategy`."""
    return min(max(int(exp(min(retry, _LEVELS_OFF))), 1000), LONGEST_RETRY_GAP)


class Network:
    """One client's view of outages. Clients that are never frozen can share one."""

    def __init__(self, clock: Clock, latency: int) -> None:
        self.latency = latency
        self.down_until = 0  # when Redis is back; a client finds out at its next retry
        self.reconnects_at = 0
        self._clock = clock
        self._retry = 0, 0  # the time and number of a retry; later ones follow from it

    @property
    def is_down(self) -> bool:
        return self._clock.now < self.reconnects_at

    def gives_up_at(self, sent_at: int) -> int:
        """When a client rejects a call that it queued in the current outage.

        ioredis counts retries for the connection and not for each call, and rejects all queued
        calls each time that the count runs out.
        """
        time, number = self._retry
        first = time + sum(map(_gap_before, range(number + 1, _MOST_RETRIES + 1)))
        first -= max(number - _MOST_RETRIES, 0) * LONGEST_RETRY_GAP
        return next_tick(first, (_MOST_RETRIES + 1) * LONGEST_RETRY_GAP, sent_at + 1)

    def cut(self, duration: int, noticed_at: int = 0) -> None:
        """Begin an outage. The client reconnects at its first retry after the end of it."""
        now = self._clock.now
        if not self.is_down:
            self._retry = max(now, noticed_at) + _gap_before(1), 1
        self.down_until = max(self.down_until, now + duration)
        self.reconnects_at, _ = self._first_retry(self.down_until)

    def hold_retries(self, until: int) -> None:
        """Put off the next retry until this time, since the client is frozen."""
        if self.is_down:
            time, number = self._first_retry(self._clock.now)
            self._retry = max(time, until), number
            self.reconnects_at, _ = self._first_retry(self.down_until)

    async def round_trip(self) -> None:
        """The wait of an async processor's call to Redis, which an outage may hold up."""
        sent_at = self._clock.now
        await asyncio.sleep(self.latency / 1000)  # even 0 lets other tasks run
        while self.is_down:
            deadline = self.gives_up_at(sent_at)
            if deadline <= self._clock.now:
                raise BullMQError(GAVE_UP)
            await asyncio.sleep((min(self.reconnects_at, deadline) - self._clock.now) / 1000)

    def _first_retry(self, earliest: int) -> tuple[int, int]:
        time, number = self._retry
        while time < earliest and number < _LEVELS_OFF:
            number += 1
            time += _gap_before(number)
        last = next_tick(time, LONGEST_RETRY_GAP, earliest)
        return last, number + (last - time) // LONGEST_RETRY_GAP

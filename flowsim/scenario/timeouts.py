"""A behavior's `timeout`, for a processor that can be cancelled."""

import asyncio
from functools import wraps
from typing import Any

from flowsim.hosts.failures import Error
from flowsim.support.times import readable

# By an attempt's token: the time that its processor has left, and the whole timeout.
TimeLeft = dict[str, tuple[int, int]]


def timed_out(timeout: int) -> Error:
    return Error(f"timed out after {readable(timeout)}")


def giving_up(processor: Any, time_left: TimeLeft) -> Any:
    """An async processor that is cancelled when its time is over."""

    @wraps(processor)
    async def timed(job: Any, *token: str) -> Any:
        if job.token not in time_left:
            return await processor(job, *token)
        left, timeout = time_left.pop(job.token)
        try:
            async with asyncio.timeout(left / 1000) as limit:
                return await processor(job, *token)
        except TimeoutError:
            if not limit.expired():
                raise
            raise timed_out(timeout) from None

    return timed

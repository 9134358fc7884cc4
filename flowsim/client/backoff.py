"""How long a failed job waits before its next attempt."""

import asyncio
import inspect
from collections.abc import Callable
from math import floor, isnan
from numbers import Real
from typing import Any

from flowsim.client.job_fields import JobFields
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.times import milliseconds
from flowsim.support.validation import brief

BUILT_IN = ("fixed", "exponential")
GIVE_UP = -1

Strategy = Callable[..., Any] | list[int]

# The longest delay, in milliseconds. It outlasts any run, yet is exact in a double.
_LONGEST = 2**50


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def backoff_delay(
    job: JobFields, error: BaseException, custom: Strategy | None, draw: Callable[[], float]
) -> float:
    """The milliseconds until a retry, or GIVE_UP. `draw` gives a number in [0, 1) for jitter."""
    backoff = job.opts.get("backoff")
    if not backoff:
        return 0
    attempts_made = job.attemptsMade + 1
    if backoff["type"] not in BUILT_IN:
        if custom is None:
            raise BullMQError(f"Unknown backoff strategy {backoff['type']}.")
        if isinstance(custom, list):
            return custom[min(attempts_made, len(custom)) - 1]
        return _as_delay(custom(attempts_made, backoff["type"], error, job))
    doublings = min(attempts_made - 1, 50) if backoff["type"] == "exponential" else 0
    delay = int(min(backoff.get("delay", 0) * 2**doublings, _LONGEST))
    jitter: float = backoff.get("jitter", 0)
    return floor(draw() * delay * jitter + delay * (1 - jitter)) if jitter else delay


async def awaited_strategy(
    strategy: Callable[..., Any], job: Any, error: BaseException
) -> Strategy:
    """Await an async strategy, and return a plain one that gives its answer or its error."""

    async def ask() -> Any:
        return await strategy(job.attemptsMade + 1, job.opts["backoff"]["type"], error, job)

    answer = asyncio.ensure_future(ask())
    await asyncio.wait([answer])
    return lambda *_: answer.result()


def _as_delay(answer: Any) -> float:
    if inspect.iscoroutine(answer):
        answer.close()
        raise InputError(
            "backoffStrategy returned a coroutine that cannot be awaited here. Declare it"
            " `async def`, and also any processor that calls moveToFailed."
        )
    if isinstance(answer, Real):
        number: Any = answer
        delay = float(max(min(number, _LONGEST), -_LONGEST))
        return 0 if isnan(delay) else delay
    try:
        return 0 if answer is None else milliseconds(answer)
    except ValueError:
        problem = f"backoffStrategy returned {brief(answer)}."
        raise InputError(f"{problem} Return milliseconds, or -1 to give up.") from None

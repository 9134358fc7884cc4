"""How long a failed job waits before its next attempt."""

from collections.abc import Callable
from math import floor

from flowsim.client.job import Job
from flowsim.errors import BullMQError

BUILT_IN = ("fixed", "exponential")
GIVE_UP = -1

# Later than any run goes, yet exact in a double.
_LONGEST = 2**50


def backoff_delay(
    job: Job,
    error: BaseException,
    custom: Callable[..., float | None] | list[int] | None,
    draw: Callable[[], float],
) -> int:
    """Milliseconds, or GIVE_UP. `draw` gives a number in [0, 1) for jitter."""
    backoff = job.opts.get("backoff")
    if not backoff:
        return 0
    attempts_made = job.attemptsMade + 1
    if backoff["type"] not in BUILT_IN:
        if custom is None:
            raise BullMQError(f"Unknown backoff strategy {backoff['type']}.")
        if isinstance(custom, list):
            return custom[min(attempts_made, len(custom)) - 1]
        return round(min(custom(attempts_made, backoff["type"], error, job) or 0, _LONGEST))
    doublings = min(attempts_made - 1, 50) if backoff["type"] == "exponential" else 0
    delay = int(min(backoff.get("delay", 0) * 2**doublings, _LONGEST))
    jitter: float = backoff.get("jitter", 0)
    return floor(draw() * delay * jitter + delay * (1 - jitter)) if jitter else delay

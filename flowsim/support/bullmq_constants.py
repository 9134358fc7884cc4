"""The numbers in BullMQ's client and scripts that several layers need. Times are milliseconds."""

# The defaults of the worker options that decide when a job stalls.
STALL_DEFAULTS = {"lockDuration": 30_000, "maxStalledCount": 1, "stalledInterval": 30_000}
# A worker waits this long before it repeats a call that failed.
PAUSE_AFTER_AN_ERROR = 5000
# The longest that the default `retryStrategy` waits before it reconnects.
LONGEST_RETRY_GAP = 20_000
# A delayed job's score is the Unix time at which it is due times this, plus a counter.
SCORES_PER_MILLISECOND = 0x1000


def due_at(score: str | float) -> int:
    """The Unix time at which the job with this score in `delayed` is due."""
    return int(float(score)) // SCORES_PER_MILLISECOND

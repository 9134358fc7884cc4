"""Blocking reads, as commands that can be tried without waiting."""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

from flowsim.store.base import RedisError, Reply
from flowsim.store.keyspace import integer

_TIMEOUT_LAST = frozenset(["BLPOP", "BRPOP", "BZPOPMIN", "BZPOPMAX", "BRPOPLPUSH", "BLMOVE"])
_TIMEOUT_FIRST = frozenset(["BLMPOP", "BZMPOP"])
MAY_BLOCK = _TIMEOUT_LAST | _TIMEOUT_FIRST | {"XREAD", "XREADGROUP"}


class BlockingRead(NamedTuple):
    attempt: list[str]  # a command whose reply is nil while there is nothing to read
    keys: list[str]  # and perhaps other words, which does no harm
    timeout: int  # in milliseconds, or 0 for none


def blocking_read(words: list[str], newest_id: Callable[[str], Reply]) -> BlockingRead | None:
    """None if this command does not block, or is so wrong that Redis refuses it at once."""
    if len(words) < 3:
        return None
    if words[0][0] == "B":
        try:
            timeout = ceil(round(float(words[-1 if words[0] in _TIMEOUT_LAST else 1]) * 1000, 6))
        except (ValueError, OverflowError):
            raise RedisError("ERR timeout is not a float or out of range") from None
        read = BlockingRead(words, list(dict.fromkeys(words[1:-1])), timeout)
    else:
        names = [word.upper() for word in words]
        streams = names.index("STREAMS") + 1 if "STREAMS" in names else 0
        if "BLOCK" not in names[: max(streams - 2, 0)]:
            return None
        block, middle = names.index("BLOCK"), (streams + len(words)) // 2
        keys = words[streams:middle]
        pairs = zip(keys, words[middle:], strict=False)
        ids = [newest_id(key) if after == "$" else after for key, after in pairs]
        attempt = [*words[:block], *words[block + 2 : middle], *ids]
        read = BlockingRead(attempt, keys, integer(words[block + 1]))
    if read.timeout < 0:
        raise RedisError("ERR timeout is negative")
    return read

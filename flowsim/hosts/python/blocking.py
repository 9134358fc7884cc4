"""Blocking reads, as reads that can be tried without waiting."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

Ask = Callable[..., Any]

_TIMEOUT_LAST = {b"BLPOP", b"BRPOP", b"BZPOPMIN", b"BZPOPMAX", b"BRPOPLPUSH", b"BLMOVE"}
_TIMEOUT_FIRST = {b"BLMPOP", b"BZMPOP"}


@dataclass(frozen=True, eq=False)
class BlockingRead:
    name: str
    keys: list[bytes]  # and perhaps other words, which does no harm
    since: int
    until: float
    attempt: Callable[[], Any]  # gives something false if there is nothing yet
    takes: bool  # what one reader gets, the next does not


def blocking_read(words: list[bytes], ask: Ask, now: int) -> BlockingRead | None:
    """None if this command does not block."""
    name = words[0]
    try:
        if name in _TIMEOUT_LAST or name in _TIMEOUT_FIRST:
            span = ceil(float(words[-1 if name in _TIMEOUT_LAST else 1]) * 1000)
            keys = list(dict.fromkeys(words[1:]))
            return BlockingRead(
                name.decode(), keys, now, now + (span or inf), lambda: _at_once(words, ask), True
            )
        if name in (b"XREAD", b"XREADGROUP"):
            return _stream_read(words, ask, now)
    except (ValueError, IndexError):  # fakeredis will say what is wrong with it
        pass
    return None


def _at_once(words: list[bytes], ask: Ask) -> Any:
    """In a transaction, Redis does not block."""
    ask(b"MULTI")
    ask(*words)
    replies = ask(b"EXEC")
    return replies[0] if isinstance(replies, list) else replies


def _stream_read(words: list[bytes], ask: Ask, now: int) -> BlockingRead:
    names = [word.upper() for word in words]
    streams = names.index(b"STREAMS") + 1
    block = names.index(b"BLOCK", 0, streams)
    middle = (streams + len(words)) // 2
    keys, ids = words[streams:middle], words[middle:]
    for number, key in enumerate(keys):
        if ids[number] == b"$":
            newest = ask(b"XREVRANGE", key, b"+", b"-", b"COUNT", b"1")
            ids[number] = newest[0][0] if isinstance(newest, list) and newest else b"0-0"
    plain = [*words[:block], *words[block + 2 : streams], *keys, *ids]
    until = now + (int(words[block + 1]) or inf)
    return BlockingRead(words[0].decode(), keys, now, until, lambda: ask(*plain), False)

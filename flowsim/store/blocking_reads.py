"""Blocking reads, as commands that can be tried without waiting."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from flowsim.store.base import RedisError
from flowsim.store.keyspace import integer

_POPS = frozenset(["BLPOP", "BRPOP", "BZPOPMIN", "BZPOPMAX"])
_MOVES = frozenset(["BRPOPLPUSH", "BLMOVE"])
_COUNTED_POPS = frozenset(["BLMPOP", "BZMPOP"])
MAY_BLOCK = _POPS | _MOVES | _COUNTED_POPS | {"WAIT", "XREAD", "XREADGROUP"}
NOT_IN_SCRIPTS = _POPS | _MOVES | {"WAIT"}


class BlockingRead(NamedTuple):
    attempt: list[str]  # a command whose reply is nil while there is nothing to read
    retries: dict[str, list[str]]  # the command to try when each key gets something
    key_type: str  # a key of another type does not end the wait
    timeout: int  # in milliseconds, or 0 for none

    @property
    def keys(self) -> list[str]:
        return list(self.retries)


def blocking_read(words: list[str], newest_id: Callable[[str], str]) -> BlockingRead | None:
    """How a command in MAY_BLOCK waits. None if this form of it does not block."""
    name = words[0]
    if name == "WAIT":  # for replicas, of which there are none, so no key ends it
        timeout = timeout_in_milliseconds(words[2])
        return BlockingRead(words, {"": words}, "", timeout) if integer(words[1]) > 0 else None
    if name[0] == "X":
        return _stream_read(words, newest_id)
    key_type = "zset" if name[1] == "Z" else "list"
    if name in _COUNTED_POPS:
        end = 3 + max(integer(words[2], "ERR numkeys should be greater than 0"), 0)
        retries = {key: [*words[:2], "1", key, *words[end:]] for key in words[3:end]}
        return BlockingRead(words, retries, key_type, _timeout_in_seconds(words[1]))
    if name in _MOVES:
        retries = {words[1]: words}
    else:
        retries = {key: [name, key, words[-1]] for key in words[1:-1]}
    return BlockingRead(words, retries, key_type, _timeout_in_seconds(words[-1]))


def may_be_in_a_script(words: Sequence[str]) -> bool:
    if words[0] not in MAY_BLOCK or words[0] in NOT_IN_SCRIPTS:
        return words[0] not in NOT_IN_SCRIPTS
    return blocking_read(list(words), lambda key: "$") is None or words[0] in _COUNTED_POPS


def _stream_read(words: list[str], newest_id: Callable[[str], str]) -> BlockingRead | None:
    options, at, timeout = words[:1], 1, None
    while at + 1 < len(words) and (option := words[at].upper()) != "STREAMS":
        length = {"BLOCK": 2, "COUNT": 2, "GROUP": 3}.get(option, 1)
        if option == "BLOCK":
            timeout = timeout_in_milliseconds(words[at + 1])
        else:
            options += words[at : at + length]
        at += length
    if timeout is None:
        return None
    middle = (at + 1 + len(words)) // 2
    keys, ids = words[at + 1 : middle], words[middle:]
    if len(keys) == len(ids) and words[0] == "XREAD":
        ids = [newest_id(key) if ids[n] == "$" else ids[n] for n, key in enumerate(keys)]
    options.append("STREAMS")
    retries = {key: [*options, key, after] for key, after in zip(keys, ids, strict=False)}
    return BlockingRead([*options, *keys, *ids], retries, "stream", timeout)


def timeout_in_milliseconds(word: str) -> int:
    return _in_range(integer(word, "ERR timeout is not an integer or out of range"))


def _timeout_in_seconds(seconds: str) -> int:
    """Parses a timeout in seconds, and returns it in milliseconds."""
    try:
        timeout = ceil(round(float(seconds) * 1000, 6))
    except (ValueError, OverflowError):
        raise RedisError("ERR timeout is not a float or out of range") from None
    return _in_range(timeout)


def _in_range(timeout: int) -> int:
    if timeout >= 2**63:
        raise RedisError("ERR timeout is out of range")
    if timeout < 0:
        raise RedisError("ERR timeout is negative")
    return timeout

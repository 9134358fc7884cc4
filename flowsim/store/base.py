"""The interface that every engine offers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

# None, an int, a str, or a list of replies.
Reply = Any
Command = Sequence[str | int]


class RedisError(Exception):
    """An error reply, from a command or from a script."""


@dataclass(frozen=True, eq=False)
class Script:
    name: str
    source: str = field(repr=False)
    # A recursive script must reach the same depth as on Redis's own interpreter.
    recursive: bool = False
    # It returns HGETALL's reply unread, as its first item. An engine may give that as a dict.
    forwards_hash: bool = False


Argument = str | bytes
# Runs a script, given the subject that fills the gaps in its keys, and then its arguments.
ScriptCall = Callable[[Sequence[Argument]], Reply]
# A key, or the two parts that stand before and after the subject.
KeyPattern = str | tuple[str, str]


@dataclass
class Writes:
    """What scripts have written since the reader last cleared these lists."""

    # The key and the first three values, or None, of each entry added to a watched stream.
    entries: list[Sequence[Any]] = field(default_factory=list)
    # (key, member) for each insert into a watched list or sorted set, and
    # (key, None) for each hash that is deleted.
    changes: list[tuple[str, str | None]] = field(default_factory=list)


class Engine(Protocol):
    """A Redis whose keys expire by a virtual clock.

    SMEMBERS and HGETALL reply in sorted order, so that no order comes from a hash.
    """

    writes: Writes

    def set_time(self, epoch_ms: int) -> None:
        """Move the clock forward. A key is gone from the instant that its expiry names."""

    def watch(self, keys: Iterable[str]) -> None:
        """Note inserts into these keys in `writes`."""

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall: ...

    def command(self, *command: str | int) -> Reply: ...

    def commands(self, batch: Iterable[Command]) -> list[Reply]: ...

    def close(self) -> None: ...

"""The interface that every engine offers."""

from collections.abc import Iterable, Sequence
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


class Packed:
    """An argument that the script reads with `cmsgpack.unpack`.

    The engine keeps its encoding in `encoded`, so an instance that is reused is encoded once.
    """

    __slots__ = ("encoded", "value")

    def __init__(self, value: object) -> None:
        self.value = value
        self.encoded: Any = None


Argument = str | int | Packed


@dataclass
class Writes:
    """What scripts have written since the reader last cleared these lists."""

    # (key, fields and values) for each entry added to a watched stream.
    entries: list[tuple[str, Sequence[Any]]] = field(default_factory=list)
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

    def run(self, script: Script, keys: Sequence[str], args: Sequence[Argument]) -> Reply: ...

    def command(self, *command: str | int) -> Reply: ...

    def commands(self, batch: Iterable[Command]) -> list[Reply]: ...

    def close(self) -> None: ...

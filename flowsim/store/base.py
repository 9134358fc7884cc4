"""What every engine offers, and the values that pass through the store.

Redis and Lua hold bytes. Inside the store each byte is one character of a `str` (Latin-1), which
compares as Redis does and crosses into Lua quickly. Such a string is called raw.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

# None, an int, a str, or a list of replies.
Reply = Any
Command = Sequence[str | int]


def to_raw(text: str) -> str:
    return text if text.isascii() else text.encode().decode("latin-1")


def to_text(raw: str) -> str:
    return raw if raw.isascii() else raw.encode("latin-1").decode(errors="replace")


class RedisError(Exception):
    """An error reply, from a command or from a script."""


class Status(str):
    """A simple string reply, such as OK. A script sees it as `{ok=...}`."""


OK = Status("OK")


@dataclass(frozen=True, eq=False)
class Script:
    name: str
    source: str = field(repr=False)
    # A recursive script must reach the same depth as on Redis's own interpreter.
    recursive: bool = False


Argument = str | bytes
# Runs a script. The first argument is the job id that its keys are built from.
ScriptCall = Callable[[Sequence[Argument]], Reply]
# A key, or the two parts that stand before and after the job id.
KeyPattern = str | tuple[str, str]


class WriteLog:
    """What has been written since the reader last cleared these lists, in raw strings."""

    def __init__(self) -> None:
        # The key, and the names and values by turns, of each write to a hash's fields.
        self.fields: list[tuple[str, Sequence[str]]] = []
        # The key and the name of each field that was deleted from a hash.
        self.deleted_fields: list[tuple[str, str]] = []
        # The key, and the names and values by turns, of each entry added to a stream.
        self.entries: list[tuple[str, Sequence[str]]] = []
        # The key and the member of each insert into a list or a sorted set, and the key and
        # the last contents of each hash that was deleted.
        self.changes: list[tuple[str, str | dict[str, str]]] = []

    def clear(self) -> None:
        self.fields.clear()
        self.deleted_fields.clear()
        self.entries.clear()
        self.changes.clear()


class Engine(Protocol):
    """A Redis whose keys expire by a virtual clock. It takes and gives ordinary text.

    SMEMBERS replies in sorted order, so that no order comes from a hash function.
    """

    log: WriteLog

    def set_time(self, epoch_ms: int) -> None:
        """Move the clock forward. A key is gone from the instant that its expiry names."""

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall: ...

    def command(self, *command: str | int) -> Reply: ...

    def commands(self, batch: Iterable[Command]) -> list[Reply]: ...

    def close(self) -> None: ...

"""What every engine offers, and the values that pass through the store."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from flowsim.store.write_log import WriteLog

# None, an int, a str, or a list of replies.
Reply = Any
Command = Sequence[str | int]


class RedisError(Exception):
    """An error reply, from a command or from a script."""


class Status(str):
    """A simple string reply, such as OK. A script sees it as `{ok=...}`."""


class Push(list[Any]):
    """A message that answers no command, such as one that was published."""


class Members(list[str]):
    """A reply that RESP3 marks as a set."""


OK = Status("OK")


class Script(NamedTuple):
    name: str
    source: str
    # A recursive script must reach the same depth as on Redis's own interpreter.
    recursive: bool = False


USER_SCRIPT = "user_script"  # the name of any script that is not BullMQ's, as in Redis's errors


Argument = str | bytes
# Runs a script. The first argument is the job id that its keys are built from.
ScriptCall = Callable[[Sequence[Argument]], Reply]
# A key, or the two parts that stand before and after the job id.
KeyPattern = str | tuple[str, str]


class Engine(Protocol):
    """A Redis whose keys expire by a virtual clock. It takes and gives ordinary text.

    SMEMBERS and HGETALL reply in sorted order, so that no order comes from a hash function.
    """

    log: WriteLog

    def set_time(self, epoch_ms: int) -> None:
        """Move the clock forward. A key is gone from the instant that its expiry names."""

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall: ...

    def command(self, *command: str | int) -> Reply: ...

    def commands(self, batch: Iterable[Command]) -> list[Reply]: ...

    def close(self) -> None: ...

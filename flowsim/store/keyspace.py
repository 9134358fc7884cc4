"""Keys with types and expiry. The commands that work on them are in `commands/`."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any, Final, TypeVar

from flowsim.store.base import RedisError
from flowsim.store.write_log import WriteLog

T = TypeVar("T")

WRONG_TYPE: Final = "WRONGTYPE Operation against a key holding the wrong kind of value"
NOT_AN_INTEGER: Final = "ERR value is not an integer or out of range"
NOT_A_FLOAT: Final = "ERR value is not a valid float"
SYNTAX_ERROR: Final = "ERR syntax error"
DATABASES: Final = 16

_MOST_CACHED_INTEGERS: Final = 1000
_LONGER_THAN_ANY_RUN: Final = 5 * 10**13  # milliseconds


class UnsupportedError(Exception):
    """Raised before any change by a command that leaves this case to fakeredis."""


class Foreign:
    """A value that fakeredis holds, such as a stream with consumer groups (see `fallback.py`)."""

    def __init__(self, kind: str, handle: Any) -> None:
        self.kind = kind
        self.handle = handle


_integers: Final[dict[str, int]] = {}  # a cache, since every job sends the same few


def integer(word: str, error: str = NOT_AN_INTEGER) -> int:
    """Parses a 64-bit integer as strictly as Redis does."""
    if (known := _integers.get(word)) is not None:
        return known
    try:
        number = int(word)
    except ValueError:
        raise RedisError(error) from None
    if str(number) != word or (len(word) > 18 and not -(2**63) <= number < 2**63):
        raise RedisError(error)
    if len(_integers) > _MOST_CACHED_INTEGERS:
        _integers.clear()
    _integers[word] = number
    return number


def span(start: int, stop: int, length: int) -> range:
    """The indexes in Redis's inclusive range, where negative numbers count from the end."""
    start = max(start + length, 0) if start < 0 else start
    stop = stop + length if stop < 0 else min(stop, length - 1)
    return range(start, max(start, stop + 1))


def wrong_type(value: object) -> Exception:
    return UnsupportedError() if isinstance(value, Foreign) else RedisError(WRONG_TYPE)


class Keyspace:
    """The keys of every database. Commands work on the selected one."""

    def __init__(self) -> None:
        self.now = 0
        self.seed = 0  # decides random replies, and the orders that Redis does not promise
        self.draws = 0
        self.log = WriteLog()
        # The values and the deadlines of the selected database. A dict that has once had a key that
        # is not a string stores each key's hash in itself, which speeds look-ups among very many
        # keys. Hence the None that is added and deleted.
        self.data: dict[Any, Any] = {None: None}
        del self.data[None]
        self.deadlines: dict[str, int] = {}
        self.selected = 0
        self.databases: dict[int, tuple[dict[Any, Any], dict[str, int]]] = {
            0: (self.data, self.deadlines)
        }
        # The members that each recent SCAN is going through, by the scan's number.
        self.scans: dict[int, list[str]] = {}
        # What to call when a key that a blocked client waits for gets something to read.
        self.awaited: dict[str, Callable[[str], None]] = {}
        self._by_deadline: list[tuple[int, int, str]] = []  # a heap, which may hold outdated rows
        self._heap_limit = 1000

    def select(self, database: int) -> None:
        self.selected = database
        self.data, self.deadlines = self.databases.setdefault(database, ({}, {}))

    def set_time(self, now: int) -> list[tuple[int, str]]:
        """Moves the clock forward, and returns the database and name of each key that expired."""
        self.now = now
        heap, selected = self._by_deadline, self.selected
        expired: list[tuple[int, str]] = []
        while heap and heap[0][0] <= now:
            deadline, database, key = heappop(heap)
            if self.databases[database][1].get(key) == deadline:
                self.select(database)
                self.delete(key)
                self.select(selected)
                expired.append((database, key))
        return expired

    def next_deadline(self) -> int | None:
        heap = self._by_deadline
        while heap and self.databases[heap[0][1]][1].get(heap[0][2]) != heap[0][0]:
            heappop(heap)
        return heap[0][0] if heap else None

    def draw(self) -> str:
        """A new seed for a command with a random reply. The run's seed decides it."""
        self.draws += 1
        return f"{self.seed}:{self.draws}"

    def expire_at(self, key: str, deadline: int) -> None:
        if deadline <= self.now:
            self.delete(key)
            return
        self.deadlines[key] = deadline
        if deadline - self.now > _LONGER_THAN_ANY_RUN:
            return
        heappush(self._by_deadline, (deadline, self.selected, key))
        if len(self._by_deadline) > self._heap_limit:
            self._order_deadlines()

    def load(self, databases: dict[int, tuple[dict[Any, Any], dict[str, int]]]) -> None:
        """Replaces the values and the deadlines of every database, and logs nothing."""
        for number, (data, deadlines) in self.databases.items():
            data.clear()
            deadlines.clear()
            if number in databases:
                data.update(databases[number][0])
                deadlines.update(databases[number][1])
        self._order_deadlines()

    def _order_deadlines(self) -> None:
        self._by_deadline = [
            (when, database, name)
            for database, (_, deadlines) in self.databases.items()
            for name, when in deadlines.items()
        ]
        heapify(self._by_deadline)
        self._heap_limit = 2 * len(self._by_deadline) + 1000

    def delete(self, key: str) -> bool:
        value = self.data.pop(key, None)
        if value is None:
            return False
        if type(value) is dict:
            self.log.changes.append((key, value))
        elif type(value) is Foreign and key in self.awaited:  # which ends a wait in XREADGROUP
            self.awaited[key](key)
        if key in self.deadlines:
            del self.deadlines[key]
        return True

    def put(self, key: str, value: object) -> None:
        self.data[key] = value
        if key in self.awaited:
            self.awaited[key](key)

    def find(self, key: str, kind: type[T]) -> T | None:
        value: T | None = self.data.get(key)
        if value is None or type(value) is kind:
            return value
        raise wrong_type(value)

    def find_or_create(self, key: str, kind: type[T]) -> T:
        value = self.find(key, kind)
        if value is None:
            value = kind()
            self.put(key, value)
        return value

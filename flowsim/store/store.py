"""Keys with types and expiry, and Redis's rules for turning arguments into text and numbers."""

from heapq import heapify, heappop, heappush
from typing import Any, TypeVar

from flowsim.store.base import RedisError, Writes

# Commands take their arguments as Lua passes them, so a number may not be text yet.
Value = str | int | float
T = TypeVar("T")

WRONG_TYPE = "WRONGTYPE Operation against a key holding the wrong kind of value"

_MOST_SHARED_TEXTS = 1000
_LONGER_THAN_ANY_RUN = 5 * 10**13  # milliseconds


def text(value: Value) -> str:
    if type(value) is str:
        return value
    if type(value) is int and -(10**17) < value < 10**17:
        return str(value)
    if type(value) in (int, float):
        return f"{value:.17g}"
    raise RedisError("ERR Lua redis lib command arguments must be strings or integers")


def integer(value: Value, error: str = "ERR value is not an integer or out of range") -> int:
    if type(value) is int:
        return value
    try:
        number = int(text(value))
    except ValueError:
        raise RedisError(error) from None
    if str(number) != value or not -(2**63) <= number < 2**63:
        raise RedisError(error)
    return number


class Texts(dict[Value, str]):
    """`text`, with one object for equal values: jobs share field names, options and times."""

    def __missing__(self, value: Value) -> str:
        if len(self) > _MOST_SHARED_TEXTS:
            self.clear()
        made = self[value] = value if type(value) is str else text(value)
        return made


class Store:
    def __init__(self) -> None:
        self.texts = Texts()
        # A dict that has had a key of another type stores hashes, and so misses more quickly.
        self.data: dict[Any, Any] = {None: None}
        del self.data[None]
        self.now = 0
        self.held_hashes: list[dict[str, str]] = []
        self.watched: set[str] = set()
        self.writes = Writes()
        self.deadlines: dict[str, int] = {}
        self._by_deadline: list[tuple[int, str]] = []  # a heap; it may hold outdated pairs

    def set_time(self, now: int) -> list[str]:
        """Returns the keys that expire."""
        self.now = now
        heap, expired = self._by_deadline, []
        while heap and heap[0][0] <= now:
            deadline, key = heappop(heap)
            if self.deadlines.get(key) == deadline:
                self.drop(key)
                expired.append(key)
        return expired

    def expire_in(self, key: str, milliseconds: int) -> None:
        deadline = self.deadlines[key] = self.now + milliseconds
        if milliseconds > _LONGER_THAN_ANY_RUN:
            return
        heappush(self._by_deadline, (deadline, key))
        if len(self._by_deadline) > 2 * len(self.deadlines) + 1000:
            self._by_deadline = [(when, name) for name, when in self.deadlines.items()]
            heapify(self._by_deadline)

    def drop(self, key: str) -> None:
        del self.data[key]
        self.deadlines.pop(key, None)

    def find(self, key: str, kind: type[T]) -> T | None:
        value = self.data.get(key)
        if value is None or type(value) is kind:
            return value
        raise RedisError(WRONG_TYPE)

    def find_or_create(self, key: str, kind: type[T]) -> T:
        value = self.data.get(key)
        if value is None:
            value = self.data[key] = kind()
        elif type(value) is not kind:
            raise RedisError(WRONG_TYPE)
        return value

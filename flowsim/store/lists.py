"""Redis's list type."""

from collections import OrderedDict
from itertools import islice


def span(start: int, stop: int, length: int) -> range:
    """The indexes in Redis's inclusive range, where negative numbers count from the end."""
    start = max(start + length, 0) if start < 0 else start
    stop = stop + length if stop < 0 else min(stop, length - 1)
    return range(start, max(start, stop + 1))


class RedisList(OrderedDict[object, str]):
    """A list that finds and removes a value without the scan that Redis makes.

    A value is its own key. The rare list with a repeated or replaced value is scanned.
    """

    is_keyed_by_value = True
    # Keys by index and indexes by value, until the list next changes.
    positions: tuple[list[object], dict[str, int]] | None = None

    def push(self, value: str, left: bool) -> None:
        key: object = value
        if value in self:
            key, self.is_keyed_by_value = object(), False
        self[key] = value
        if left:
            self.move_to_end(key, False)
        self.positions = None

    def take(self, left: bool) -> str:
        self.positions = None
        return self.popitem(not left)[1]

    def remove(self, value: str, count: int) -> int:
        """Remove `count` matches from the left, from the right if negative, or all if 0."""
        self.positions = None
        if self.is_keyed_by_value:
            return 0 if self.pop(value, None) is None else 1
        keys = [key for key, item in self.items() if item == value]
        keys = keys[count:] if count < 0 else keys[: count or None]
        for key in keys:
            del self[key]
        self.is_keyed_by_value = all(key == item for key, item in self.items())
        return len(keys)

    def index(self, value: str) -> int | None:
        if not self.is_keyed_by_value:
            return next((at for at, item in enumerate(self.values()) if item == value), None)
        return self._positions()[1][value] if value in self else None

    def replace(self, index: int, value: str) -> None:
        self[self._positions()[0][index]] = value
        self.is_keyed_by_value = False

    def range(self, start: int, stop: int) -> list[str]:
        length = len(self)
        wanted = span(start, stop, length)
        if not wanted:
            return []
        if wanted.start <= length - wanted.stop:
            return list(islice(self.values(), wanted.start, wanted.stop))
        backwards = reversed(self.values())
        return list(islice(backwards, length - wanted.stop, length - wanted.start))[::-1]

    def trim(self, start: int, stop: int) -> None:
        kept = span(start, stop, len(self))
        for _ in range(min(kept.start, len(self))):
            self.take(left=True)
        while len(self) > len(kept):
            self.take(left=False)

    def _positions(self) -> tuple[list[object], dict[str, int]]:
        if self.positions is None:
            self.positions = list(self), {value: at for at, value in enumerate(self.values())}
        return self.positions

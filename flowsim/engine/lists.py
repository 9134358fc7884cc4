"""Redis's list type."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import islice


def span(start: int, stop: int, length: int) -> range:
    """The indexes in Redis's inclusive range, where negative numbers count from the end."""
    start = max(start + length, 0) if start < 0 else start
    stop = stop + length if stop < 0 else min(stop, length - 1)
    return range(start, max(start, stop + 1))


class RedisList:
    """A list that finds and removes a value without the scan that Redis makes.

    Each item has a slot number, and slots rise from left to right, with gaps.
    """

    __slots__ = ("_left", "_order", "_right", "_slots_of", "items")

    def __init__(self) -> None:
        self.items: OrderedDict[int, str] = OrderedDict()
        self._slots_of: dict[str, list[int]] = {}
        self._left = 0
        self._right = -1
        self._order: list[int] | None = None  # slots by index, until a push or a removal

    def push(self, value: str, left: bool) -> None:
        if left:
            slot = self._left = self._left - 1
            self.items[slot] = value
            self.items.move_to_end(slot, last=False)
        else:
            slot = self._right = self._right + 1
            self.items[slot] = value
        self._slots_of.setdefault(value, []).append(slot)
        self._order = None

    def pop(self, left: bool) -> str:
        slot, value = self.items.popitem(not left)
        self._forget(value, slot)
        self._order = None
        return value

    def remove(self, value: str, count: int) -> int:
        """Remove `count` matches from the left, from the right if negative, or all if 0."""
        slots = self._slots_of.pop(value, None)
        if slots is None:
            return 0
        if 0 < abs(count) < len(slots):
            slots.sort(reverse=count < 0)
            slots, self._slots_of[value] = slots[: abs(count)], slots[abs(count) :]
        for slot in slots:
            del self.items[slot]
        self._order = None
        return len(slots)

    def index(self, value: str) -> int | None:
        slots = self._slots_of.get(value)
        return None if slots is None else bisect_left(self._slots(), min(slots))

    def replace(self, index: int, value: str) -> None:
        slot = self._slots()[index]
        self._forget(self.items[slot], slot)
        self.items[slot] = value
        self._slots_of.setdefault(value, []).append(slot)

    def range(self, start: int, stop: int) -> list[str]:
        length = len(self.items)
        wanted = span(start, stop, length)
        if not wanted:
            return []
        if wanted.start <= length - wanted.stop:
            return list(islice(self.items.values(), wanted.start, wanted.stop))
        backwards = reversed(self.items.values())
        return list(islice(backwards, length - wanted.stop, length - wanted.start))[::-1]

    def trim(self, start: int, stop: int) -> None:
        kept = span(start, stop, len(self.items))
        for _ in range(min(kept.start, len(self.items))):
            self.pop(left=True)
        while len(self.items) > len(kept):
            self.pop(left=False)

    def _slots(self) -> list[int]:
        if self._order is None:
            self._order = list(self.items)
        return self._order

    def _forget(self, value: str, slot: int) -> None:
        slots = self._slots_of[value]
        if len(slots) == 1:
            del self._slots_of[value]
        else:
            slots.remove(slot)

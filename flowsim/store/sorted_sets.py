"""Redis's sorted set type."""

from collections.abc import Sequence
from math import inf, nextafter

from sortedcontainers import SortedList

Entry = tuple[float, str]


class SortedSet:
    """Scores by member. The order is worked out when first asked for, which is often never."""

    __slots__ = ("_index", "scores")

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self._index: SortedList[Entry] | None = None

    def add(self, member: str, score: float) -> int:
        """Set a member's score, and return 1 if the member is new."""
        old = self.scores.get(member)
        if old != score:
            self.scores[member] = score
            if self._index is not None:
                if old is not None:
                    self._index.remove((old, member))
                self._index.add((score, member))
        return 1 if old is None else 0

    def remove(self, member: str) -> bool:
        score = self.scores.pop(member, None)
        if score is not None and self._index is not None:
            self._index.remove((score, member))
        return score is not None

    def at(self, ranks: range) -> Sequence[Entry]:
        """The entries with these ranks, which may run backwards."""
        if not ranks:
            return ()
        if len(self.scores) == 1:
            ((member, score),) = self.scores.items()
            return ((score, member),)
        low, high = sorted((ranks[0], ranks[-1]))
        return self._ordered()[low : high + 1][:: ranks.step]

    def ranks_between(self, low: float, high: float) -> range:
        """The ranks of the entries whose scores lie in this closed interval."""
        ordered = self._ordered()
        start = ordered.bisect_left((low, ""))
        stop = len(ordered) if high == inf else ordered.bisect_left((nextafter(high, inf), ""))
        return range(start, max(start, stop))

    def _ordered(self) -> "SortedList[Entry]":
        if self._index is None:
            self._index = SortedList((score, member) for member, score in self.scores.items())
        return self._index

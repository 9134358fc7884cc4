"""Finds the queue that a misspelt one was meant to be."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_DIGITS = re.compile(r"\d+")
_MOST_NAMES_TO_COMPARE = 300


class LookalikeQueues:
    def __init__(self, served_keys: Iterable[str]) -> None:
        self._served = {key.rpartition(":")[2].casefold(): key for key in served_keys}

    def of(self, queue_key: str) -> str | None:
        """The key of a served queue with the same name, or nearly the same."""
        name, served = queue_key.rpartition(":")[2].casefold(), self._served
        if name in served or len(served) > _MOST_NAMES_TO_COMPARE:
            return served.get(name)
        # Queues that differ only in a number, such as shards, are meant to differ.
        others = [other for other in served if _DIGITS.sub("0", other) != _DIGITS.sub("0", name)]
        close = get_close_matches(name, others, n=1, cutoff=0.85)
        return served[close[0]] if close else None

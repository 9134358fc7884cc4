"""Finds the queue that a misspelt one was meant to be."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from flowsim.support.markup import clipped

_DIGITS = re.compile(r"\d+")
_MOST_NAMES_TO_COMPARE = 300


class LookalikeQueues:
    def __init__(self, served_keys: Iterable[str]) -> None:
        self._served = {_name(key).casefold(): key for key in served_keys}

    def advice(self, queue_key: str, message: str, remedy: str) -> tuple[str, str]:
        """The message and remedy for a queue with no worker, naming any queue with a like name."""
        other = self._closest(queue_key)
        if other is None or other == queue_key:
            return message, remedy
        part = "prefix" if _name(other) == _name(queue_key) else "queue name"
        return (
            f"{message} Its full name is '{clipped(queue_key)}', and there are workers on"
            f" '{clipped(other)}'.",
            f"If these are meant to be one queue, give the job and the workers the same {part}."
            f" Otherwise {remedy[0].lower()}{remedy[1:]}",
        )

    def _closest(self, queue_key: str) -> str | None:
        """The key of a served queue with the same name, or nearly the same."""
        name, served = _name(queue_key).casefold(), self._served
        if name in served or len(served) > _MOST_NAMES_TO_COMPARE:
            return served.get(name)
        # Queues that differ only in a number, such as shards, are meant to differ.
        others = [other for other in served if _DIGITS.sub("0", other) != _DIGITS.sub("0", name)]
        close = get_close_matches(name, others, n=1, cutoff=0.85)
        return served[close[0]] if close else None


def _name(queue_key: str) -> str:
    return queue_key.rpartition(":")[2]

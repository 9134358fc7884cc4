"""Reads a parent's children, whole or by the page.

A server's scan order and cursors depend on its hash seed. Here a cursor is a position in
the order in which children were attached, which keeps SCAN's promise on every engine: a
child that is there throughout is returned, and the last cursor is 0.
"""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from typing_extensions import TypedDict

from flowsim.client.codec import Json, from_json, pairs
from flowsim.client.connection import QueueLink
from flowsim.client.options import Count, PositiveCount
from flowsim.record.traces import IGNORED, PENDING, PROCESSED, Children
from flowsim.store.commands.scans import COMPACT_BYTES, COMPACT_FIELDS
from flowsim.support.validation import closed
from flowsim.timing.chance import draw

# Redis keeps a small set, like a small hash, in a compact form that has an order.
_COMPACT_SET_MEMBERS = 128  # from Redis 7.2 on
_UUID_LENGTH = 36

# For each of a parent's keys, a pattern that finds the children that may be in it. It searches
# `Children.hints`, which has one byte of flags for each child.
_MAY_BE_IN = {
    suffix: re.compile(b"[%s]" % bytes(hint for hint in range(8) if hint & bit))
    for suffix, bit in {"dependencies": PENDING, "processed": PROCESSED, "failed": IGNORED}.items()
}


@closed
class Page(TypedDict, total=False):
    cursor: Count
    count: PositiveCount


@closed
class DependenciesOptions(TypedDict, total=False):
    processed: Page
    unprocessed: Page
    ignored: Page
    failed: Page


@closed
class DependenciesCountOptions(TypedDict, total=False):
    processed: bool
    unprocessed: bool
    ignored: bool
    failed: bool


class Dependencies:
    def __init__(self, link: QueueLink, job_id: str) -> None:
        self._link = link
        self._id = job_id

    def values(self) -> Json:
        return _parsed(self._whole_hash("processed"))

    def failures(self) -> dict[str, str]:
        return self._whole_hash("failed")

    def pending(self) -> list[str]:
        keys: list[str] = self._command("SMEMBERS", "dependencies")
        is_compact = len(keys) <= _COMPACT_SET_MEMBERS and all(map(self._is_short, keys))
        return keys if is_compact else self._shuffled(keys)

    def counts(self, opts: DependenciesCountOptions) -> dict[str, int]:
        kinds = [kind for kind, wanted in opts.items() if wanted]
        kinds = kinds or ["processed", "unprocessed", "ignored", "failed"]
        counts = self._link.run("getDependencyCounts", kinds, self._id)
        return dict(zip(kinds, counts, strict=True))

    def read(self, opts: DependenciesOptions) -> Json:
        if not opts:
            return {
                "processed": self.values(),
                "unprocessed": self.pending(),
                "failed": self._command("ZRANGE", "unsuccessful", 0, -1),
                "ignored": self.failures(),
            }
        found: Json = {}
        if "processed" in opts:
            values, cursor = self._hash_page("processed", *_bounds(opts["processed"]))
            found |= {"processed": _parsed(values), "nextProcessedCursor": cursor}
        if "ignored" in opts:
            values, cursor = self._hash_page("failed", *_bounds(opts["ignored"]))
            found |= {"ignored": values, "nextIgnoredCursor": cursor}
        if "failed" in opts:
            # This copies a bug in Node's client: the count is used as the last index, so
            # page two is empty and the cursor never returns to 0.
            cursor, count = _bounds(opts["failed"])
            keys = self._command("ZRANGE", "unsuccessful", cursor, count - 1)
            found |= {"failed": keys, "nextFailedCursor": cursor + count}
        if "unprocessed" in opts:
            keys, cursor = self._set_page(*_bounds(opts["unprocessed"]))
            found |= {"unprocessed": keys, "nextUnprocessedCursor": cursor}
        return found

    def _command(self, name: str, suffix: str, *args: str | int) -> Any:
        return self._link.command(name, f"{self._id}:{suffix}", *args)

    def _whole_hash(self, suffix: str) -> dict[str, str]:
        """Reads a hash, in the order in which children finished if it is small, else shuffled."""
        fields = pairs(self._command("HGETALL", suffix))
        if not self._is_compact(fields):
            return {key: fields[key] for key in self._shuffled(fields)}
        job_at = self._link.connection.recorder.job_at
        ranks = {key: job.finish_rank for key in fields if (job := job_at(key))}
        return {key: fields[key] for key in sorted(fields, key=ranks.__getitem__)}

    def _is_compact(self, fields: dict[str, str]) -> bool:
        return len(fields) <= COMPACT_FIELDS and all(
            len(value.encode()) <= COMPACT_BYTES and self._is_short(key)
            for key, value in fields.items()
        )

    def _is_short(self, key: str) -> bool:
        """Whether a job's key would fit a compact hash in Node, where a generated id is a UUID."""
        queue, _, job_id = key.rpartition(":")
        if self._link.connection.ids.has_generated(job_id):
            return len(queue.encode()) + 1 + _UUID_LENGTH <= COMPACT_BYTES
        return len(key.encode()) <= COMPACT_BYTES

    def _shuffled(self, keys: Iterable[str]) -> list[str]:
        """Orders keys by the run's seed, as a server orders them by its random hash seed."""
        seed = self._link.connection.seed
        return sorted(keys, key=lambda key: draw(seed, f"hash order\n{key}"))

    def _hash_page(self, suffix: str, cursor: int, count: int) -> tuple[dict[str, str], int]:
        size = self._command("HLEN", suffix)
        fits_one_page = size <= count and not cursor
        if size <= COMPACT_FIELDS or fits_one_page:
            whole = self._whole_hash(suffix)
            if fits_one_page or self._is_compact(whole):
                return whole, 0
        return self._scan("HGET", suffix, cursor, count)

    def _set_page(self, cursor: int, count: int) -> tuple[list[str], int]:
        size = self._command("SCARD", "dependencies")
        if not size or (size <= count and not cursor):
            return self.pending(), 0
        found, cursor = self._scan("SISMEMBER", "dependencies", cursor, count)
        return list(found), cursor

    def _scan(self, probe: str, suffix: str, cursor: int, count: int) -> tuple[Json, int]:
        """A page of children and the next cursor. The `probe` command confirms each child."""
        children = self._link.trace.jobs[self._id].children or Children()
        container = f"{self._link.base}{self._id}:{suffix}"
        candidates = (hit.start() for hit in _MAY_BE_IN[suffix].finditer(children.hints, cursor))
        found: Json = {}
        while positions := list(islice(candidates, count - len(found))):
            keys = [children.jobs[position].key for position in positions]
            replies = self._link.connection.engine.commands((probe, container, k) for k in keys)
            found |= {
                k: reply for k, reply in zip(keys, replies, strict=True) if reply not in (None, 0)
            }
        return {key: found[key] for key in self._shuffled(found)}, next(candidates, 0)


def _bounds(page: Page) -> tuple[int, int]:
    return page.get("cursor", 0), page.get("count", 20)


def _parsed(values: dict[str, str]) -> Json:
    return {key: from_json(value) for key, value in values.items()}

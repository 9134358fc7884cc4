"""Finds a server's queues, and looks at the state of each."""

from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from redis.exceptions import NoPermissionError

from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.live.events import StreamEvent, newest_first, read_event
from flowsim.live.live_server import PAGE, LiveServer, pages
from flowsim.support.bullmq_constants import SCORES_PER_MILLISECOND

_LISTS = ("wait", "paused", "active")
_SORTED_SETS = ("prioritized", "delayed", "waiting-children", "completed", "failed", "repeat")
_RECENT_EVENTS = 2000


def is_marker(job_id: str) -> bool:
    """BullMQ 4 wakes workers by putting these among the ids in a queue's lists."""
    return job_id.startswith("0:")


class ActiveJob(NamedTuple):
    name: str
    started_at: int
    holder: str | None  # the id of the worker that has its lock

    @property
    def is_locked(self) -> bool:
        return self.holder is not None


@dataclass
class Connections:
    """How many connections are named after one queue's workers."""

    node: int = 0  # a Node worker names one connection
    # A Python worker names two, or every connection of a pool that it was given.
    python: int = 0
    python_blocking: int = 0  # those of Python whose last command was a wait for jobs
    # Those of either client that are waiting for jobs, or have only just sent a command.
    awake: int = 0


@dataclass
class Look:
    """What was read of a queue at about one moment."""

    time: int
    meta: dict[str, str]
    counts: dict[str, int]  # by state, and `repeat` for schedulers. `waiting` includes `paused`
    active: dict[str, ActiveJob]
    overdue: int  # delayed jobs whose time has come
    limiter_count: int  # jobs started in the rate limiter's current window
    limiter_ttl: int  # milliseconds left of that window
    has_stalled_check: bool
    last_event: StreamEvent | None

    @property
    def ready(self) -> int:
        """How many jobs a worker with a free slot could start now, if no limit applied."""
        return self.counts["waiting"] + self.counts["prioritized"] + self.overdue

    @property
    def unfinished(self) -> int:
        """How many jobs have not finished, apart from parents that wait for children."""
        return self.ready - self.overdue + self.counts["delayed"] + len(self.active)

    @property
    def lockless(self) -> list[str]:
        """The ids of the active jobs whose locks have expired."""
        return [job_id for job_id, job in self.active.items() if not job.is_locked]

    @property
    def is_paused(self) -> bool:
        return "paused" in self.meta

    def setting(self, name: str) -> int | None:
        return int(float(self.meta[name])) if name in self.meta else None


@dataclass(eq=False)
class LiveQueue:
    server: LiveServer = field(repr=False)
    prefix: str
    name: str
    connections: Connections | None = None  # if CLIENT LIST could be read

    @cached_property
    def key(self) -> str:
        return f"{self.prefix}:{self.name}"

    @cached_property
    def base(self) -> str:
        return f"{self.key}:"

    @property
    def title(self) -> str:
        return self.name if self.prefix == DEFAULT_PREFIX else self.key

    @cached_property
    def seen(self) -> Look:
        """The first look at the queue, which is kept."""
        return self.look()

    @property
    def shows_its_workers(self) -> bool:
        """Whether CLIENT LIST shows every worker. On a cluster, some clients give no name."""
        return self.connections is not None and not self.server.is_cluster

    @property
    def connected(self) -> int | None:
        """How many workers are connected, or None if CLIENT LIST could not be read.

        A Node worker names one connection. A Python worker names two, or every connection of a pool
        that it was given, so Python workers are estimated: each either blocks in a wait for jobs,
        or holds locks, or does both.
        """
        if (known := self.connections) is None or not known.python:
            return None if known is None else known.node
        holders = len({job.holder for job in self.seen.active.values() if job.is_locked})
        least = known.node + max(known.python_blocking, 1)
        likely = min(known.node + known.python // 2, known.node + known.python_blocking + holders)
        # A lock may have outlived its worker, so holders count only up to the connections.
        return max(least, likely, min(holders, known.node + known.python))

    @cached_property
    def recent_events(self) -> list[StreamEvent]:
        """The queue's latest events, oldest first."""
        return list(islice(newest_first(self.server, self.base), _RECENT_EVENTS))[::-1]

    @cached_property
    def duplicated_at(self) -> dict[str, int]:
        """When each id was last added again while its job existed, by the recent events."""
        return {event.job: event.time for event in self.recent_events if event.kind == "duplicated"}

    def look(self) -> Look:
        server, base, now = self.server, self.base, self.server.now()
        last, meta, overdue, count, ttl, checked, *rest = server.ask_all(
            [
                ("XREVRANGE", base + "events", "+", "-", "COUNT", 1),
                ("HGETALL", base + "meta"),
                ("ZCOUNT", base + "delayed", "-inf", now * SCORES_PER_MILLISECOND),
                ("GET", base + "limiter"),
                ("PTTL", base + "limiter"),
                ("EXISTS", base + "stalled-check"),
                *(("LRANGE", base + name, -2, -1) for name in ("wait", "paused")),
                *(("LLEN", base + name) for name in _LISTS),
                *(("ZCARD", base + name) for name in _SORTED_SETS),
            ]
        )
        markers = sum(map(is_marker, rest[0] + rest[1]))
        counts = dict(zip((*_LISTS, *_SORTED_SETS), rest[2:], strict=True))
        counts["waiting"] = max(counts.pop("wait") + counts.pop("paused") - markers, 0)
        active = self._active_jobs() if counts["active"] else {}
        counts["active"] = len(active)
        count, ttl = (int(float(count)), ttl) if count and ttl > 0 else (0, 0)
        last_event = read_event(*last[0]) if last else None
        return Look(now, meta, counts, active, overdue, count, ttl, bool(checked), last_event)

    def active_ids(self) -> list[str]:
        ids: list[str] = []
        while True:
            page = self.server.ask("LRANGE", self.base + "active", len(ids), len(ids) + PAGE - 1)
            ids += page
            if len(page) < PAGE:
                return [job_id for job_id in ids if not is_marker(job_id)]

    def next_ids(self, count: int) -> list[str]:
        """The ids of up to `count` jobs that have not started, from the next in line."""
        lists = [("LRANGE", self.base + name, -count, -1) for name in ("wait", "paused")]
        sets = [("ZRANGE", self.base + name, 0, count - 1) for name in ("prioritized", "delayed")]
        waiting, paused, prioritized, delayed = self.server.ask_all(lists + sets)
        ids = (*reversed(waiting), *reversed(paused), *prioritized, *delayed)
        return [job_id for job_id in ids if not is_marker(job_id)][:count]

    def _active_jobs(self) -> dict[str, ActiveJob]:
        jobs = {}
        for ids in pages(self.active_ids()):
            keys = [self.base + job_id for job_id in ids]
            locks = self.server.ask_all(("GET", f"{key}:lock") for key in keys)
            rows = self.server.ask_all(("HMGET", key, "name", "processedOn") for key in keys)
            for job_id, lock, (name, start) in zip(ids, locks, rows, strict=True):
                holder = lock and lock.partition(":")[0]  # a token is WORKER:NUMBER
                jobs[job_id] = ActiveJob(name or "", int(float(start or 0)), holder)
        return jobs


class LiveQueues:
    """Every queue of a server that this user may read."""

    def __init__(self, server: LiveServer) -> None:
        self._server = server
        self._by_base: dict[str, LiveQueue] = {}
        clients = server.clients()
        self._connections = None if clients is None else _by_queue(clients)
        # No one key is in every queue: BullMQ 4 may write no `meta`, and a queue with only a
        # worker has no `events`.
        keys = server.keys_ending(":events", ":meta", ":stalled-check")
        bases = {key[: key.rindex(":") + 1] for key in keys}
        self.found = [self.at(base) for base in self._confirmed(bases)]

    def at(self, base: str) -> LiveQueue:
        """The queue whose keys start with `base`, whether or not it exists."""
        if base not in self._by_base:
            prefix, _, name = base[:-1].rpartition(":")
            connections = None if self._connections is None else self._connections[base]
            self._by_base[base] = LiveQueue(self._server, prefix, name, connections)
        return self._by_base[base]

    def split(self, job_key: str) -> tuple[LiveQueue, str]:
        """Splits a job's key into its queue and its id.

        Prefixes and ids may hold colons, so it splits at the last colon that ends a known queue.
        """
        at = last = job_key.rfind(":")
        if queue := self._by_base.get(job_key[: at + 1]):  # the usual case, once for every child
            return queue, job_key[at + 1 :]
        while at > 0 and job_key[: at + 1] not in self._by_base:
            at = job_key.rfind(":", 0, at)
        at = (at if at > 0 else last) + 1
        return self.at(job_key[:at]), job_key[at:]

    def _confirmed(self, candidates: set[str]) -> list[str]:
        """The candidates that are BullMQ's queues. Bull, and other programs, have similar keys."""
        bases = sorted(base for base in candidates if base.count(":") > 1)
        names = ("events", "meta", "stalled-check", "id")
        asked = (("TYPE", base + name) for base in bases for name in names)
        types = pages(self._server.ask_all(asked, tolerant=True), len(names))
        confirmed, denied = [], 0
        for base, (events, meta, check, counter) in zip(bases, types, strict=True):
            denied += isinstance(events, NoPermissionError)
            has_had_jobs = counter == "string" and (events == "stream" or meta == "hash")
            has_only_a_worker = counter == "none" and check == "string"
            if has_had_jobs or has_only_a_worker or (meta == "hash" and self._has_meta(base)):
                confirmed.append(base)
        if denied:
            self._server.could_not_learn(
                f"What is in {denied:,} more that may be queues, since this user may not read"
                " their keys."
            )
        return confirmed

    def _has_meta(self, base: str) -> bool:
        return bool(self._server.ask("HEXISTS", base + "meta", "opts.maxLenEvents"))


def _by_queue(nodes: Iterable[Iterable[Mapping[str, str]]]) -> defaultdict[str, Connections]:
    """Counts workers' connections by queue.

    On a cluster a worker may connect to every node, so each count is that of the fullest node.
    """
    queues = defaultdict[str, Connections](Connections)
    for clients in nodes:
        for base, counts in _on_one_node(clients).items():
            queues[base] = Connections(*map(max, astuple(counts), astuple(queues[base])))
    return queues


def _on_one_node(clients: Iterable[Mapping[str, str]]) -> dict[str, Connections]:
    """A worker's connection is named PREFIX:QUEUE. Only Node puts QUEUE in base64."""
    queues = defaultdict[str, Connections](Connections)
    for client in clients:
        full_name = client.get("name", "").partition(":w:")[0].removesuffix(":w")
        is_awake = "b" in client.get("flags", "") or int(client.get("idle", 0)) <= 1
        as_python = queues[f"{full_name}:"]
        as_python.python += 1
        as_python.python_blocking += client.get("cmd") == "bzpopmin"
        as_python.awake += is_awake
        prefix, _, name = full_name.rpartition(":")
        with suppress(ValueError):
            as_node = queues[f"{prefix}:{b64decode(name, validate=True).decode()}:"]
            as_node.node += 1
            as_node.awake += is_awake
    return queues

"""Reads a live server or cluster, with read commands only and a page at a time."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import redis

from flowsim.store.connecting import connect_to_read, explained
from flowsim.support.errors import InputError
from flowsim.support.progress import progress_bar
from flowsim.support.times import readable

PAGE = 500
_KEYS_PER_SCAN = 1000
_SCANS_AT_ONCE = 50  # Redis runs the commands of a pipeline back to back
_MOST_CLIENTS_TO_LIST = 2000  # CLIENT LIST has no pages, and takes a few microseconds a client
_QUIET_SECONDS = 2
_LONGEST_SILENCE = 15  # seconds; a primary pings its replicas every 10
_REMEDY = (
    "Give its user the ACL +@read on BullMQ's keys, and +time +info +client|list. Add +select for a"
    " database other than 0, and +cluster|slots +command on a cluster."
)

Command = tuple[Any, ...]
T = TypeVar("T")


def pages(items: Iterable[T], size: int = PAGE) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, size)):
        yield page


@contextmanager
def reading(url: str, progress: bool = False) -> Iterator["LiveServer"]:
    client, label = connect_to_read(url, _REMEDY)
    try:
        with client, explained(label, _REMEDY):
            yield LiveServer(client, label, progress)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{label} has a field that BullMQ did not write ({error}).") from None


def _address(node: Any) -> str:
    options = node.get_connection_kwargs()
    return str(options.get("path") or f"{options.get('host')}:{options.get('port')}")


class LiveServer:
    """A connection to a live server or cluster, with the few ways in which it is read."""

    def __init__(self, client: Any, label: str, progress: bool) -> None:
        self._client = client
        self._progress = progress
        self._opened_at = time.monotonic()
        self.label = label
        self.is_cluster = isinstance(client, redis.RedisCluster)
        self._nodes = [client]
        if self.is_cluster:
            self._nodes = [client.get_redis_connection(node) for node in client.get_primaries()]
        self.unknown: list[str] = []  # what this user was not allowed to learn
        self._clock_offset = self._read_clock_offset()
        hello = self._nodes[0].execute_command("HELLO")  # which any user may send
        self.is_replica = hello[hello.index("role") + 1] == "replica"

    @cached_property
    def info(self) -> dict[str, dict[str, Any]]:
        """What INFO says on each primary, by its address. It is empty if INFO is denied."""
        try:
            return {_address(node): node.info() for node in self._nodes}
        except redis.ResponseError:
            self.could_not_learn(
                "Whether the server is out of memory, since INFO was denied. Give this user +time"
                " +info +client|list to learn all of this."
            )
            return {}

    @cached_property
    def staleness(self) -> str | None:
        """What shows that this is a replica that has lost its primary, if anything does."""
        for info in self.info.values() if self.is_replica else ():
            if info.get("master_link_status") == "down":
                seconds = info.get("master_link_down_since_seconds", -1)
                since = f" for {readable(seconds * 1000)}" if seconds > 0 else ""
                return f"its link to the primary has been down{since}"
            if (seconds := info.get("master_last_io_seconds_ago", 0)) > _LONGEST_SILENCE:
                return f"it has heard nothing from the primary for {readable(seconds * 1000)}"
        return None

    def now(self) -> int:
        """The server's time, in milliseconds since 1970."""
        return round((time.time() + self._clock_offset) * 1000)

    def ask(self, *command: Any) -> Any:
        return self._client.execute_command(*command)

    def ask_all(
        self, commands: Iterable[Command], *, tolerant: bool = False, at_once: int = PAGE
    ) -> list[Any]:
        """The replies, in order. If `tolerant`, a refusal is returned in place of its reply."""
        replies = []
        for page in pages(commands, at_once):
            pipeline = self._client.pipeline(transaction=False)
            for command in page:
                pipeline.execute_command(*command)
            replies += pipeline.execute(raise_on_error=not tolerant)
        return replies

    def scan_all(self, command: str, keys: Sequence[str]) -> list[list[Any]]:
        """The members of each set (SSCAN), or the pairs of each hash or sorted set."""
        found: list[dict[str, Any]] = [{} for _ in keys]
        cursors = dict.fromkeys(range(len(keys)), 0)
        while cursors:
            asked = [(command, keys[at], cursor, "COUNT", PAGE) for at, cursor in cursors.items()]
            replies = self.ask_all(asked, at_once=_SCANS_AT_ONCE)
            for at, (cursor, items) in zip(list(cursors), replies, strict=True):
                # A scan may repeat a member.
                found[at].update(dict.fromkeys(items) if command == "SSCAN" else items)
                cursors[at] = cursor
            cursors = {at: cursor for at, cursor in cursors.items() if cursor}
        return [list(each if command == "SSCAN" else each.items()) for each in found]

    def keys_ending(self, *endings: str) -> set[str]:
        """Scans every primary for the keys that have one of these endings."""
        found: set[str] = set()
        total = sum(node.dbsize() for node in self._nodes) * len(endings)
        with self.showing(total, "keys searched for queues") as advance:
            for node in self._nodes:
                cursors = dict.fromkeys(endings, 0)
                while cursors:
                    pipeline = node.pipeline(transaction=False)
                    for ending, cursor in cursors.items():
                        pipeline.scan(cursor, match=f"*{ending}", count=_KEYS_PER_SCAN)
                    replies = dict(zip(cursors, pipeline.execute(), strict=True))
                    found.update(key for _, keys in replies.values() for key in keys)
                    cursors = {ending: reply[0] for ending, reply in replies.items() if reply[0]}
                    advance(_KEYS_PER_SCAN * len(replies))
        return found

    def clients(self) -> list[list[dict[str, str]]] | None:
        """Each node's connections to this database, or None if workers cannot be listed."""
        database = str(self._nodes[0].get_connection_kwargs().get("db") or 0)
        most = max((info.get("connected_clients", 0) for info in self.info.values()), default=None)
        why = "INFO or CLIENT LIST was denied"
        if self.is_replica:
            why = "this is a replica, and they connect to its primary"
        elif most is not None and most > _MOST_CLIENTS_TO_LIST:
            why = f"listing {most:,} clients would hold the server up"
        elif most is not None:
            with suppress(redis.ResponseError):
                lists = (node.client_list() for node in self._nodes)
                return [[c for c in clients if c.get("db", "0") == database] for clients in lists]
        self.could_not_learn(
            f"Which workers are connected, since {why}. Workers are known by their locks, their"
            " stalled checks and the jobs that they start."
        )
        return None

    def could_not_learn(self, sentence: str) -> None:
        if sentence not in self.unknown:
            self.unknown.append(sentence)

    @contextmanager
    def showing(self, total: int, what: str) -> Iterator[Any]:
        """Yields a function that advances a progress bar, which shows only if reading is slow."""
        quiet = max(self._opened_at + _QUIET_SECONDS - time.monotonic(), 0.2)
        with progress_bar(total, what, delay=quiet, disable=not self._progress) as bar:
            yield lambda steps: bar.update(min(steps, total - bar.n))

    def _read_clock_offset(self) -> float:
        try:
            seconds, microseconds = self._nodes[0].time()
        except redis.ResponseError:
            self.could_not_learn(
                "The server's time, since TIME was denied. Ages go by this machine's clock."
            )
            return 0
        return float(seconds + microseconds / 1e6 - time.time())

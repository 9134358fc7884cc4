"""Tells clients of changes to keys, through keyspace notifications and WATCH.

Commands are observed only while one of those is in use, so other runs pay nothing for them.
"""

from collections.abc import Callable, Sequence

from flowsim.store.base import RedisError, Reply
from flowsim.store.catalog import refusal, spec_of
from flowsim.store.key_events import KeyEvent, ObservedWrite
from flowsim.store.memory import MemoryEngine
from flowsim.store.pubsub import Channels

_ALL_CLASSES = "g$lshzxetd"  # what the flag A stands for, in the order in which Redis shows them


class WatchedKeys:
    """The keys that one client watches, each with its database."""

    def __init__(self) -> None:
        self.keys: set[tuple[int, str]] = set()
        self.has_changed = False


class Notifier:
    def __init__(self, engine: MemoryEngine, channels: Channels) -> None:
        self.on_write: Callable[[], None] = lambda: None  # while commands are observed
        self._engine = engine
        self._keyspace = engine.keyspace
        self._channels = channels
        self._flags = ""  # with A written out
        self._watches: set[WatchedKeys] = set()
        self._expired: list[tuple[int, str]] = []  # not yet published

    @property
    def flags(self) -> str:
        """The setting `notify-keyspace-events`."""
        return self._flags.replace(_ALL_CLASSES, "A")

    def set_flags(self, flags: str) -> None:
        letters = set(flags.replace("A", _ALL_CLASSES))
        if not letters <= set(_ALL_CLASSES + "KEmn"):
            raise RedisError("ERR CONFIG SET failed - Invalid event class character")
        if letters & set("mn"):
            raise refusal("the flags m and n of CONFIG SET notify-keyspace-events")
        self._flags = "".join(letter for letter in _ALL_CLASSES + "KE" if letter in letters)
        self._observe_if_needed()

    def watch(self, watch: WatchedKeys, database: int, keys: Sequence[str]) -> None:
        watch.keys.update((database, key) for key in keys)
        self._watches.add(watch)
        self._observe_if_needed()

    def unwatch(self, watch: WatchedKeys) -> None:
        if watch in self._watches:
            watch.keys, watch.has_changed = set(), False
            self._watches.remove(watch)
            self._observe_if_needed()

    def next_expiry(self) -> int | None:
        """When `publish_expired` should next be called, if anyone could be listening."""
        if "x" not in self._flags or not self._channels.subscribers:
            return None
        return self._keyspace.now if self._expired else self._keyspace.next_deadline()

    def publish_expired(self) -> None:
        """Announces expired keys. That is not done at once, since the clock is moving then."""
        if self._expired:
            expired, self._expired = self._expired, []
            for database, key in expired:
                self._publish(database, KeyEvent("x", "expired", key))

    def note_deletion(self, database: int, key: str, event: str) -> None:
        self._touch(database, key)
        if event == "evicted":
            self._publish(database, KeyEvent("e", event, key))
        elif "x" in self._flags and self._channels.subscribers:
            self._expired.append((database, key))

    def observe(self, words: Sequence[str], run: Callable[[], Reply]) -> Reply:
        """Calls `run`, which runs the command, and tells clients what it changed."""
        db, spec = self._keyspace, spec_of(words)
        if not spec.event_class:
            return run()
        if spec.name in ("FLUSHALL", "FLUSHDB"):  # these fire no events
            present = [place for place in self._watched() if self._exists(*place)]
            reply = run()
            for place in present:
                if not self._exists(*place):
                    self._touch(*place)
        else:
            write = ObservedWrite(db, self._engine.raw.run, spec, words)
            reply = run()
            for event in write.events(reply):
                if not event.name.startswith("xgroup"):
                    self._touch(db.selected, event.key)
                self._publish(db.selected, event)
        self.on_write()
        return reply

    def _observe_if_needed(self) -> None:
        self._engine.raw.observer = self if self._flags or self._watches else None

    def _watched(self) -> set[tuple[int, str]]:
        return {place for watch in self._watches for place in watch.keys}

    def _exists(self, database: int, key: str) -> bool:
        return key in self._keyspace.databases[database][0]

    def _touch(self, database: int, key: str) -> None:
        for watch in self._watches:
            watch.has_changed |= (database, key) in watch.keys

    def _publish(self, database: int, event: KeyEvent) -> None:
        if event.event_class in self._flags:
            if "K" in self._flags:
                self._channels.publish(f"__keyspace@{database}__:{event.key}", event.name)
            if "E" in self._flags:
                self._channels.publish(f"__keyevent@{database}__:{event.name}", event.key)

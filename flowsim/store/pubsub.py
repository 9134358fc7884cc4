"""Publish and subscribe."""

from collections import Counter
from collections.abc import Callable, Sequence

from flowsim.store.base import Push, RedisError, Reply
from flowsim.store.commands.scans import matcher

# A command's prefix says what it is about: none for channels, P for patterns, S for shard channels.
_PREFIXES = ("", "P", "S")
SUBSCRIBING = frozenset(p + verb for p in _PREFIXES for verb in ("SUBSCRIBE", "UNSUBSCRIBE"))

Deliver = Callable[[Push], None]


class Channels:
    def __init__(self) -> None:
        # Each subscriber's names by prefix, in the order in which it asked for them.
        self.subscribers: dict[Deliver, dict[str, dict[str, None]]] = {}

    def counts(self, subscriber: Deliver) -> list[int]:
        """How many channels, patterns and shard channels a subscriber has."""
        return [len(self.subscribers.get(subscriber, {}).get(p, ())) for p in _PREFIXES]

    def change(self, subscriber: Deliver, command: str, names: Sequence[str]) -> list[Push]:
        """Carries out one of the SUBSCRIBING commands, and returns a confirmation for each name."""
        prefix = command.removesuffix("SUBSCRIBE").removesuffix("UN")
        own = self.subscribers.setdefault(subscriber, {p: {} for p in _PREFIXES})[prefix]
        chosen: Sequence[str | None] = names or list(own)
        confirmations = []
        for name in chosen or [None]:
            if "UN" in command or name is None:
                own.pop(name or "", None)
            else:
                own[name] = None
            channels, patterns, shards = self.counts(subscriber)
            count = shards if prefix == "S" else channels + patterns
            confirmations.append(Push([command.lower(), name, count]))
        if not any(self.counts(subscriber)):
            self.leave(subscriber)
        return confirmations

    def leave(self, subscriber: Deliver) -> None:
        self.subscribers.pop(subscriber, None)

    def publish(self, channel: str, message: str, prefix: str = "") -> int:
        deliveries = []
        for subscriber, names in self.subscribers.items():
            if channel in names[prefix]:
                deliveries.append((subscriber, [f"{prefix.lower()}message", channel]))
            if not prefix:
                patterns = [pattern for pattern in names["P"] if matcher(pattern)(channel)]
                deliveries += [(subscriber, ["pmessage", each, channel]) for each in patterns]
        for subscriber, start in deliveries:
            subscriber(Push([*start, message]))
        return len(deliveries)

    def describe(self, subcommand: str, *args: str) -> Reply:
        """Answers PUBSUB."""
        subcommand = subcommand.upper()
        prefix = "P" if subcommand == "NUMPAT" else "S" if subcommand.startswith("SHARD") else ""
        listeners = Counter(name for names in self.subscribers.values() for name in names[prefix])
        if subcommand == "NUMPAT":
            return len(listeners)
        if subcommand.endswith("NUMSUB"):
            return [part for channel in args for part in (channel, listeners[channel])]
        if len(args) > 1:
            raise RedisError(f"ERR wrong number of arguments for '{subcommand}'")
        return list(filter(matcher(args[0] if args else "*"), listeners))

"""Publish and subscribe."""

from collections.abc import Callable, Sequence

from flowsim.store.base import Push
from flowsim.store.commands.scans import matcher

SUBSCRIBING = frozenset(["SUBSCRIBE", "PSUBSCRIBE", "UNSUBSCRIBE", "PUNSUBSCRIBE"])

Deliver = Callable[[Push], None]


class Channels:
    def __init__(self) -> None:
        # Each subscriber's channels, and its patterns, in the order in which it asked for them.
        self._subscribers: dict[Deliver, tuple[dict[str, None], dict[str, None]]] = {}

    def has(self, subscriber: Deliver) -> bool:
        return subscriber in self._subscribers

    def change(self, subscriber: Deliver, command: str, names: Sequence[str]) -> None:
        """Carry out one of the SUBSCRIBING commands, which confirms each name by itself."""
        channels, patterns = self._subscribers.setdefault(subscriber, ({}, {}))
        own = patterns if command[0] == "P" else channels
        chosen: Sequence[str | None] = names or list(own)
        for name in chosen or [None]:
            if "UN" in command or name is None:
                own.pop(name or "", None)
            else:
                own[name] = None
            subscriber(Push([command.lower(), name, len(channels) + len(patterns)]))
        if not channels and not patterns:
            self.leave(subscriber)

    def leave(self, subscriber: Deliver) -> None:
        self._subscribers.pop(subscriber, None)

    def publish(self, channel: str, message: str) -> int:
        deliveries = []
        for subscriber, (channels, patterns) in self._subscribers.items():
            messages = [["message", channel]] if channel in channels else []
            messages += [["pmessage", each, channel] for each in patterns if matcher(each)(channel)]
            deliveries += [(subscriber, Push([*start, message])) for start in messages]
        for subscriber, push in deliveries:
            subscriber(push)
        return len(deliveries)

"""The kinds of message, and how they are written on a channel."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar, dataclass_transform

_Answer = TypeVar("_Answer")

BY_NAME: dict[str, type["Message"]] = {}


@dataclass_transform()
class Message:
    """Anything that is sent between Python and Node. Each subclass is made a dataclass."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        BY_NAME[cls.__name__] = dataclass(cls)


class Event(Message):
    """Something that Python gives a process to handle in its next turn."""


class NodeAction(Message):
    """Something that a process did. Python carries the actions of a turn out in order."""


class Question(Message, Generic[_Answer]):
    """Something that a process must know at once. It waits for the answer."""


def encode(message: Message) -> tuple[str, Message]:
    return type(message).__name__, message


def decode(message: list[Any]) -> Message:
    return BY_NAME[message[0]](**message[1])

"""Finds users' own code on a stack, or in a coroutine that is waiting."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_users(frame: FrameType) -> bool:
    file = frame.f_globals.get("__file__")
    if not isinstance(file, str):
        return module_of(frame) == "__main__"
    return not file.startswith(_LIBRARIES) and not module_of(frame).startswith("flowsim.")


def users_place(frames: Iterable[FrameType]) -> str:
    """The words " at FILE:LINE" for the first of these frames that is the user's own."""
    for frame in filter(is_users, frames):
        return f" at {line_of(frame)}"
    return ""


def line_of(frame: FrameType) -> str:
    """FILE:LINE. A notebook's cell has no file, so it is known by the function in it."""
    file = frame.f_globals.get("__file__")
    if not file:
        return f"line {frame.f_lineno} of the cell with {frame.f_code.co_name}"
    return f"{os.path.basename(file)}:{frame.f_lineno}"


def is_importing_a_library() -> bool:
    """Whether the running code is a library's own start-up, with none of the user's inside it."""
    inner = takewhile(lambda frame: not is_users(frame), stack())
    return any(module_of(frame) == "importlib._bootstrap" for frame in inner)


def stack() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    return (frame for frame, _ in walk_stack(sys._getframe(1)))


def awaiting(coroutine: Any) -> Iterator[tuple[Any, FrameType]]:
    """A waiting coroutine and each one that it waits for, with their frames, outermost first."""
    while coroutine is not None:
        kind = next((k for k in ("cr", "gi", "ag") if hasattr(coroutine, f"{k}_frame")), None)
        if kind is None:
            return
        if (frame := getattr(coroutine, f"{kind}_frame")) is not None:
            yield coroutine, frame
        coroutine = getattr(coroutine, "gi_yieldfrom" if kind == "gi" else f"{kind}_await")

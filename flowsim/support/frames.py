"""Finds users' own code on a stack, or in a coroutine that is waiting."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# The packages that flowsim itself drives, whose frames say nothing about where a job is.
_OWN_GROUND = sys.stdlib_module_names | {"flowsim", "bullmq", "redis", "simpy"}
# The packages that have given a run a processor or an application.
_users_packages = {"__main__"}
# What stands between a coroutine and the async generator, or the `__await__`, that it waits for.
_GO_BETWEENS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")
_STEP_STARTERS: set[CodeType] = set()


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def note_users_code(function: object) -> None:
    """From now on the package of this function is the user's, however it was installed."""
    while hasattr(function, "func"):  # a partial
        function = function.func
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package not in _OWN_GROUND:
        _users_packages.add(package)


def is_users(frame: FrameType) -> bool:
    return is_users_module(module_of(frame))


def is_users_module(module: str) -> bool:
    """Whether a module is the user's own. The folder that it is in makes no difference.

    A library is a package that was installed from an index, and has given no processor.
    """
    package = module.partition(".")[0]
    return package in _users_packages or not (package in _OWN_GROUND or _is_library(package))


def is_beyond_flowsim(frame: FrameType) -> bool:
    """Whether a frame is the user's, or is in a library that flowsim knows nothing about."""
    return module_of(frame).partition(".")[0] not in _OWN_GROUND


@cache
def _is_library(package: str) -> bool:
    if package == "None" or package.startswith("namedtuple_"):  # code that a library generated
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    folders = [*getattr(sys.modules.get(package), "__path__", ()), *filter(None, [file])]
    return any(package in _installed_in(str(Path(each).parent)) for each in folders)


@cache
def _installed_in(folder: str) -> set[str]:
    """The top-level packages of the distributions in a folder that came from an index."""
    from importlib.metadata import distributions

    packages: set[str] = set()
    for distribution in distributions(path=[folder]):
        installer = (distribution.read_text("INSTALLER") or "").strip()
        is_local = distribution.read_text("direct_url.json") and installer != "conda"
        # Only a source tree has that file.
        if not is_local and not distribution.read_text("SOURCES.txt"):
            files = distribution.read_text("top_level.txt") or distribution.read_text("RECORD")
            packages |= {re.split("[/.,]", line, maxsplit=1)[0] for line in (files or "").split()}
    return packages


def users_line(frames: Iterable[FrameType]) -> str | None:
    """FILE:LINE for the first of these frames that is the user's own."""
    return next(map(line_of, filter(is_users, frames)), None)


def users_place(frames: Iterable[FrameType]) -> str:
    """The words " at FILE:LINE" for `users_line`, or none."""
    return f" at {line}" if (line := users_line(frames)) else ""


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


def starts_steps(function: F) -> F:
    """Marks a function that calls users' code. `running_step` lists no frame outside it."""
    _STEP_STARTERS.add(function.__code__)
    return function


def running_step() -> Iterator[FrameType]:
    """The running frames, innermost first, without those of whoever is running the simulation."""
    return takewhile(lambda frame: frame.f_code not in _STEP_STARTERS, stack())


def awaiting(coroutine: Any) -> Iterator[tuple[Any, FrameType]]:
    """A waiting coroutine and each one that it waits for, with their frames, outermost first."""
    while coroutine is not None:
        if hasattr(coroutine, "cr_frame"):
            frame, inner = coroutine.cr_frame, coroutine.cr_await
        elif hasattr(coroutine, "gi_frame"):
            frame, inner = coroutine.gi_frame, coroutine.gi_yieldfrom
        elif hasattr(coroutine, "ag_frame"):
            frame, inner = coroutine.ag_frame, coroutine.ag_await
        elif type(coroutine).__name__ in _GO_BETWEENS:
            frame, inner = None, gc.get_referents(coroutine)[0]
        else:
            return
        if frame is not None:
            yield coroutine, frame
        coroutine = inner

"""Cleans up after a process that was killed before it could do so itself.

A signal's default action runs no `finally` block, and joblib kills a study's processes outright.
So the first use starts a small detached process, which holds a list of chores and the other end
of a pipe. When the pipe closes, it does the chores that were never cancelled.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import count

_chore_numbers = count()


def after_exit(function: Callable[..., object], *args: str | int) -> Callable[[], None]:
    """Have a module-level function called when this process is gone. Returns a way to cancel."""
    pipe, number = _pipe_to_janitor(os.getpid()), next(_chore_numbers)
    _send(pipe, [number, function.__module__, function.__name__, args])
    return lambda: _send(pipe, [number])


@cache
def _pipe_to_janitor(_process_id: int) -> int:
    """Start the janitor, once for each process, and return the pipe to it.

    Chores may hold passwords, which other users could see on a command line but not in a pipe.
    """
    reading, writing = os.pipe()
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", __file__]
    started = subprocess.Popen(
        command, stdin=reading, stdout=quiet, stderr=quiet, start_new_session=True
    )
    os.close(reading)
    if hasattr(os, "fork"):
        started.wait()
    _send(writing, list(map(str, sys.path)))
    return writing


def _send(pipe: int, message: object) -> None:
    with suppress(OSError):  # the janitor was killed, which is no reason to stop a run
        os.write(pipe, json.dumps(message).encode() + b"\n")


def _serve() -> None:
    if hasattr(os, "fork"):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if os.fork():  # so as not to be killed with the tree of processes that started it
            os._exit(0)
    sys.path[:] = json.loads(sys.stdin.readline())
    chores = {}
    for line in sys.stdin:
        chore_number, *chore = json.loads(line)
        if chore:
            chores[chore_number] = chore
        else:
            chores.pop(chore_number, None)
    for module, name, args in reversed(chores.values()):
        with suppress(Exception):  # there is nobody left to tell
            getattr(import_module(module), name)(*args)


if __name__ == "__main__":
    _serve()

"""Stops a Node process that has started without flowsim, and so with no guard on its network.

A shell can do that by clearing the environment, as in `env -i node`. Only the operating system
then shows the process. Node takes longer to start and load a Redis client than this takes to look.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_LOOK_EVERY = 25  # real milliseconds


class UnguardedWatch:
    def __init__(self, root_pid: int, option: str) -> None:
        """`option` is what NODE_OPTIONS holds in a guarded process."""
        self._root_pid = root_pid
        self._option = option
        self._suspects: set[int] = set()
        self._next_look = 0.0

    def kill_one(self, now: float) -> str | None:
        """Kill an unguarded descendant of the command, if there is one, and return its words."""
        if now < self._next_look and not self._suspects:
            return None
        self._next_look = now + _LOOK_EVERY
        suspects, self._suspects = self._suspects, set()
        with suppress(psutil.Error):
            for process in filter(self._is_unguarded, _family(self._root_pid)):
                # A process shows no environment in the middle of an exec, so one look is no proof.
                if process.pid in suspects:
                    words = " ".join(process.cmdline())
                    process.kill()
                    return words
                self._suspects.add(process.pid)
        return None

    def _is_unguarded(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            is_node = Path(process.exe()).name in ("node", "nodejs")
            return is_node and self._option not in process.environ().get("NODE_OPTIONS", "")
        return False


def _family(pid: int) -> list[psutil.Process]:
    """A process and its descendants."""
    root = psutil.Process(pid)
    if not Path(f"/proc/{pid}/task/{pid}/children").exists():
        return [root, *root.children(recursive=True)]  # which reads every process on the machine
    family = [root]
    for parent in family:  # grows as it goes
        for child in _children(parent.pid):
            with suppress(psutil.Error):
                family.append(psutil.Process(child))
    return family


def _children(pid: int) -> list[int]:
    """Linux lists them under the thread that started each. Any thread may end meanwhile."""
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listing:
                children += map(int, listing.read().split())
    return children

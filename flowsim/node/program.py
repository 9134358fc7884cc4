"""The operating system's side of a Node command: its processes, their output and their channels.

Only one side runs at a time. A process sends a line of JSON and waits for the answer.
"""

import codecs
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from flowsim.node.commands import JAVASCRIPT
from flowsim.support.errors import InputError
from flowsim.support.patches import unpatched

_OLDEST_NODE = 20
_KEPT_OUTPUT = 2000  # characters
_CHUNK = 1 << 18
# In real milliseconds.
_LOOK_FOR_EXIT_EVERY = 5
_LOOK_FOR_CTRL_C_EVERY = 500
_SAY_WAITING_AFTER = 20_000
# Leads the process group. Its input closes however Python ends, and then it kills the group.
_REAPER = 'read _; rm -rf "$0"; kill -KILL 0'
_STILL_WAITING = (
    "virtual time stands still while {} is busy with something real, such as a build, a watch"
    " mode, another program or an endless loop. Press Ctrl-C if that will never end."
)


def check_version(version: str) -> None:
    if int(version.partition(".")[0]) < _OLDEST_NODE:
        raise InputError(f"this is Node {version}. Install Node {_OLDEST_NODE} or later.")


def _real_milliseconds() -> float:
    """The `time` module may be following a run's clock."""
    return os.times().elapsed * 1000


class Channel:
    """The connection to one process or thread."""

    def __init__(self, connection: socket.socket, wait: Callable[[int], None]) -> None:
        # Python processors may run beside Node, and then the socket's own methods are guarded.
        self._descriptor = connection.detach()
        self._wait = wait

    def send(self, message: object) -> None:
        line = orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE)
        with suppress(ConnectionError):  # the process has died, as the next `receive` will say
            while line:
                line = line[os.write(self._descriptor, line) :]

    def receive(self) -> Any:
        """The next message, or None if the process has ended."""
        chunks: list[bytes] = []
        while not chunks or not chunks[-1].endswith(b"\n"):
            self._wait(self._descriptor)
            try:
                chunks.append(os.read(self._descriptor, _CHUNK))
            except ConnectionError:
                return None
            if not chunks[-1]:
                return None
        return orjson.loads(b"".join(chunks))

    def close(self) -> None:
        os.close(self._descriptor)


class Program:
    """Everything that one command starts. It listens at `socket_path` for its processes."""

    def __init__(self, name: str, is_interrupted: Callable[[], bool] = bool) -> None:
        self.name = name
        self._is_interrupted = is_interrupted
        self.output_tail = ""
        self._folder = tempfile.mkdtemp(prefix="flowsim-")
        self.socket_path = os.path.join(self._folder, "node")
        with unpatched():
            self._listener = socket.create_server(self.socket_path, family=socket.AF_UNIX)
        self._early: dict[int | None, Channel] = {}  # of children whose turn has not come
        self._poll = select.poll()
        self._outputs: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self._reaper: subprocess.Popen[bytes] | None = None
        self._root: subprocess.Popen[bytes] | None = None

    def launch(self, line: str) -> None:
        preload = orjson.dumps(str(JAVASCRIPT / "preload.cjs")).decode()
        environment = {
            "UV_THREADPOOL_SIZE": "1",  # so that file operations end in the order they began
            "npm_config_update_notifier": "false",
            **os.environ,
            "NODE_OPTIONS": f"--require {preload} {os.environ.get('NODE_OPTIONS', '')}",
            "FLOWSIM_NODE": orjson.dumps({"socket": self.socket_path}).decode(),
        }
        with unpatched():
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER, self._folder], stdin=subprocess.PIPE, process_group=0
            )
            self._root = root = subprocess.Popen(
                ["/bin/sh", "-c", line],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self._reaper.pid,
            )
        for name in ("stdout", "stderr"):
            descriptor = getattr(root, name).fileno()
            self._outputs[descriptor] = name, codecs.getincrementaldecoder("utf-8")("replace")
            self._poll.register(descriptor, select.POLLIN)

    @property
    def status(self) -> int | None:
        """The command's exit status, or minus the signal that ended it, once it has ended."""
        return None if self._root is None else self._root.poll()

    def accept(self, has_ended: Callable[[], bool], child: int | None = None) -> Channel | None:
        """Wait for one process to say hello, unless `has_ended()` first."""
        while child not in self._early:
            if not self._wait(self._listener.fileno(), has_ended):
                return None
            self._accept_one()
        return self._early.pop(child)

    def _accept_one(self) -> None:
        with unpatched():
            channel = Channel(self._listener.accept()[0], self._wait_for_message)
        if (message := channel.receive()) is None:
            channel.close()
        else:
            self._early[message[1]["child"]] = channel
            check_version(message[1]["node"])

    def check_for_strays(self) -> None:
        """Refuse what some process of the command tried to do outside the run."""
        if (refused := Path(f"{self.socket_path}.refused")).exists():
            raise InputError(
                f"{self.name} started a process or thread outside the run, which was stopped from"
                f" reaching Redis at {refused.read_text()}. Start it with fork(), or give it a"
                " --node of its own."
            )
        while select.select([self._listener], [], [], 0)[0]:
            self._accept_one()
        if None in self._early:
            raise InputError(
                f"the command of {self.name} runs several Node applications at once, so their"
                " order is not fixed. Give each a --node of its own."
            )

    def pass_output_on(self, timeout: int = 0) -> list[int]:
        """Returns the other descriptors that are ready."""
        ready = []
        for descriptor, _ in self._poll.poll(timeout):
            if descriptor not in self._outputs:
                ready.append(descriptor)
            elif chunk := os.read(descriptor, _CHUNK):
                name, decoder = self._outputs[descriptor]
                self._write(name, decoder.decode(chunk))
            else:
                self._poll.unregister(descriptor)
        return ready

    def kill(self) -> None:
        if self._reaper is not None and self._root is not None:
            self.pass_output_on()
            with unpatched(), self._root:  # which closes its pipes, and waits
                self._reaper.communicate(b"\n")
                self._root.kill()
            self._reaper = None
            self._poll = select.poll()
        while self._early:
            self._early.popitem()[1].close()
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, name: str, text: str) -> None:
        self.output_tail = (self.output_tail + text)[-_KEPT_OUTPUT:]
        stream = getattr(sys, name)
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()

    def _wait_for_message(self, descriptor: int) -> None:
        self._wait(descriptor, None)

    def _wait(self, descriptor: int, has_ended: Callable[[], bool] | None) -> bool:
        timeout = _LOOK_FOR_CTRL_C_EVERY if has_ended is None else _LOOK_FOR_EXIT_EVERY
        self._poll.register(descriptor, select.POLLIN)
        try:
            began, has_said = _real_milliseconds(), self._root is None
            while descriptor not in self.pass_output_on(timeout):
                if has_ended is not None and has_ended():
                    return False
                waited = _real_milliseconds() - began
                if waited >= _LOOK_FOR_CTRL_C_EVERY and self._is_interrupted():
                    raise KeyboardInterrupt  # since this step of the run may never end
                if waited >= _SAY_WAITING_AFTER and not has_said:
                    has_said = True
                    print(f"flowsim: {_STILL_WAITING.format(self.name)}", file=sys.stderr)
            return True
        finally:
            self._poll.unregister(descriptor)

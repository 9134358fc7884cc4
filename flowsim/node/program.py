"""The operating system's side of a Node command: its processes, their output and their channels."""

import codecs
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import orjson

from flowsim.node.channel import Channel
from flowsim.node.commands import JAVASCRIPT, check_version
from flowsim.node.messages.kinds import Message
from flowsim.node.messages.turns import Hello
from flowsim.node.unguarded import UnguardedWatch
from flowsim.support.errors import InputError
from flowsim.support.patches import unpatched

_KEPT_OUTPUT = 2000  # characters
_CHUNK = 1 << 18
# In real milliseconds.
_LOOK_EVERY = 5
_HEED_CTRL_C_AFTER = 500
_SAY_WAITING_AFTER = 20_000
# Leads the process group. Its input closes however Python ends, and then it kills the group.
_REAPER = 'read _; rm -rf "$0"; kill -KILL 0'
# A command such as `NODE_OPTIONS=--inspect node app.js` would start Node without flowsim, and so
# unguarded. This script comes first on the PATH, and puts flowsim back.
_NODE_SCRIPT = """\
#!/bin/sh
bin={bin} option={option} settings={settings}
case $NODE_OPTIONS in *"$option"*) ;; *) NODE_OPTIONS="$option $NODE_OPTIONS" ;; esac
export NODE_OPTIONS FLOWSIM_NODE="${{FLOWSIM_NODE:-$settings}}"
case $PATH in *"$bin:"*) PATH=${{PATH%%"$bin:"*}}${{PATH#*"$bin:"}} ;; esac
exec node "$@"
"""
_STILL_WAITING = (
    "virtual time stands still while {} is busy with something real, such as a build, a watch"
    " mode, another program or an endless loop. Press Ctrl-C if that will never end."
)


def _real_milliseconds() -> float:
    """Read the real clock. The `time` module may be following a run's."""
    return os.times().elapsed * 1000


class Program:
    """Everything that one command starts. Its processes find Python through `folder`."""

    def __init__(self, name: str, is_interrupted: Callable[[], bool] = bool) -> None:
        self.name = name
        self.output_tail = ""
        self.joined_at_once = False  # its Node process said hello before it ran any of its script
        self.folder = tempfile.mkdtemp(prefix="flowsim-")
        self.is_interrupted = is_interrupted
        # Answers the questions of processes that stay outside the run.
        self.answer_outsider: Callable[[Message], object] = lambda _question: None
        with unpatched():
            path = os.path.join(self.folder, "channel")
            self._listener = socket.create_server(path, family=socket.AF_UNIX)
        self._early: dict[int | None, Channel] = {}  # of children whose turn has not come
        self._poll = select.poll()
        self._poll.register(self._listener, select.POLLIN)
        self._outputs: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self._reaper: subprocess.Popen[bytes] | None = None
        self._root: subprocess.Popen[bytes] | None = None
        self._unguarded: UnguardedWatch | None = None
        self._option = f"--require {orjson.dumps(str(JAVASCRIPT / 'preload.cjs')).decode()}"
        self._settings = orjson.dumps({"folder": self.folder}).decode()
        self._bin = Path(self.folder, "bin")
        self._write_node_script()

    def _write_node_script(self) -> None:
        values = {"bin": str(self._bin), "option": self._option, "settings": self._settings}
        text = _NODE_SCRIPT.format_map({name: shlex.quote(text) for name, text in values.items()})
        self._bin.mkdir()
        (self._bin / "node").write_text(text, "utf-8")
        (self._bin / "node").chmod(0o700)

    def launch(self, line: str) -> None:
        environment = {
            "npm_config_update_notifier": "false",
            **os.environ,
            "UV_THREADPOOL_SIZE": "1",  # so that file operations end in the order they began
            "PATH": f"{self._bin}:{os.environ.get('PATH', os.defpath)}",
            "NODE_OPTIONS": f"{self._option} {os.environ.get('NODE_OPTIONS', '')}",
            "FLOWSIM_NODE": self._settings,
        }
        with unpatched():
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", _REAPER, self.folder], stdin=subprocess.PIPE, process_group=0
            )
            self._root = root = subprocess.Popen(
                ["/bin/sh", "-c", line],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=self._reaper.pid,
            )
        self._unguarded = UnguardedWatch(root.pid, self._option)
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
        if self._wait(lambda _ready: child in self._early, has_ended):
            return self._early.pop(child)
        return None

    def check_for_strays(self) -> None:
        """Answer any process that is waiting, and refuse a second application."""
        self._serve(timeout=0)
        if None in self._early:
            raise InputError(
                f"the command of {self.name} runs several Node applications at once, so their"
                " order is not fixed. Give each a --node of its own."
            )

    def wait_for_message(self, descriptor: int) -> None:
        self._poll.register(descriptor, select.POLLIN)
        try:
            self._wait(lambda ready: descriptor in ready, None)
        finally:
            self._poll.unregister(descriptor)

    def kill(self) -> None:
        if self._reaper is not None and self._root is not None:
            self._poll.unregister(self._listener)
            self._serve(timeout=0)
            with unpatched(), self._root:  # which closes its pipes, and waits
                self._reaper.communicate(b"\n")
                self._root.kill()
            self._reaper = None
        self._poll = select.poll()
        while self._early:
            self._early.popitem()[1].close()
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _wait(
        self, is_over: Callable[[list[int]], bool], has_ended: Callable[[], bool] | None
    ) -> bool:
        """Serve the processes until `is_over` holds, or else until `has_ended()`."""
        began, has_said = _real_milliseconds(), self._root is None
        while not is_over([]) and not is_over(self._serve(_LOOK_EVERY)):
            if has_ended is not None and has_ended():
                return False
            waited = _real_milliseconds() - began
            if waited > 2 * _LOOK_EVERY:
                self._refuse_unguarded()
            if waited >= _HEED_CTRL_C_AFTER and self.is_interrupted():
                raise KeyboardInterrupt  # since this step of the run may never end
            if waited >= _SAY_WAITING_AFTER and not has_said:
                has_said = True
                print(f"flowsim: {_STILL_WAITING.format(self.name)}", file=sys.stderr)
        return True

    def _refuse_unguarded(self) -> None:
        if self._unguarded is not None and (
            words := self._unguarded.kill_one(_real_milliseconds())
        ):
            raise InputError(
                f"{self.name} started `{words}` without flowsim's NODE_OPTIONS, so its network was"
                " not guarded, and it was killed. Call it as `node`, and keep PATH."
            )

    def _serve(self, timeout: int) -> list[int]:
        """Pass output on and take new connections. Returns the other descriptors that are ready."""
        ready = [descriptor for descriptor, _ in self._poll.poll(timeout)]
        for descriptor in ready:
            if descriptor in self._outputs:
                self._pass_output_on(descriptor)
        if self._listener.fileno() in ready:
            self._accept_one()
        return ready

    def _accept_one(self) -> None:
        with unpatched():
            channel = Channel(self._listener.accept()[0])
        message = channel.receive()
        if isinstance(message, Hello):
            channel.wait = self.wait_for_message
            self._early[message.child] = channel
            self.joined_at_once |= message.child is None and not message.is_late
            check_version(message.node)
            return
        with closing(channel):
            channel.send(message and self.answer_outsider(message))

    def _pass_output_on(self, descriptor: int) -> None:
        if not (chunk := os.read(descriptor, _CHUNK)):
            self._poll.unregister(descriptor)
            return
        name, decoder = self._outputs[descriptor]
        text = decoder.decode(chunk)
        self.output_tail = (self.output_tail + text)[-_KEPT_OUTPUT:]
        stream = getattr(sys, name)
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()

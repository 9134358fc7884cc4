"""The Node process that runs `player.cjs`. It is kept for the next run, as it is slow to start."""

import os
import shlex
import weakref
from collections.abc import Callable
from pathlib import Path

from flowsim.node.channel import Channel
from flowsim.node.commands import check_for_node
from flowsim.node.messages.kinds import Message, decode, encode
from flowsim.node.messages.player import CannotLoad, Reset
from flowsim.node.messages.turns import LastReport, Turn, TurnReport, Welcome
from flowsim.node.program import Program
from flowsim.record.format import EPOCH
from flowsim.support.errors import InputError

_SCRIPT = Path(__file__).with_name("player.cjs")
_MOST_KEPT = 3


class Runtime:
    """One Node process with one BullMQ package. To its actors it is their channel."""

    def __init__(self, package: Path) -> None:
        check_for_node()
        self.key = os.getpid(), package  # after a fork, the child needs its own Node
        self.script_names: dict[str, str] = {}  # Node says these only once
        self._interrupts: list[Callable[[], bool]] = []
        interrupts = self._interrupts
        program = Program("BullMQ", lambda: any(asked() for asked in interrupts))
        program.launch("exec " + shlex.join(["node", str(_SCRIPT), str(package)]))
        self._program = program
        channel = program.accept(lambda: program.status is not None)
        self._kill = weakref.finalize(self, _kill, os.getpid(), program, channel)
        if channel is None:
            raise self._lost()
        self._channel = channel
        self.send(Welcome(epoch=EPOCH, now=0, seed=""))
        report = self.receive()
        assert isinstance(report, TurnReport)
        for action in map(decode, filter(None, report.actions)):
            if isinstance(action, CannotLoad):
                self._kill()
                raise InputError(
                    f"Node cannot load {package}: {action.message}. Give a copy that is installed"
                    " with its dependencies, such as node_modules/bullmq."
                )

    def send(self, message: object) -> None:
        self._is_in_a_turn = True
        self._channel.send(message)

    def receive(self) -> Message:
        message = self._channel.receive()
        if message is None or isinstance(message, LastReport):
            raise self._lost()
        self._is_in_a_turn = not isinstance(message, TurnReport)
        return message

    def close(self) -> None:
        """Do nothing, since other actors use the process after one has ended."""

    def release(self) -> None:
        """Keep the process for the next run, now that this one is over."""
        self._interrupts.clear()
        if self._is_in_a_turn or not self._kill.alive:  # it was interrupted
            self._kill()
            return
        self.send(Turn(now=0, events=[encode(Reset())]))
        self.receive()
        _kept.append(self)
        del _kept[:-_MOST_KEPT]

    @classmethod
    def acquire(cls, package: Path, is_interrupted: Callable[[], bool]) -> "Runtime":
        fitting = (each for each in _kept if each.key == (os.getpid(), package))
        if runtime := next(fitting, None):
            _kept.remove(runtime)
        if runtime is None or runtime._program.status is not None:
            runtime = cls(package)
        runtime._interrupts.append(is_interrupted)
        return runtime

    def _lost(self) -> InputError:
        self._kill()
        output = self._program.output_tail.strip()
        return InputError(f"the Node process that runs {self.key[1]} has ended. {output}".strip())


_kept: list[Runtime] = []


def _kill(owner: int, program: Program, channel: Channel | None) -> None:
    if os.getpid() == owner:
        program.kill()
        if channel is not None:
            channel.close()

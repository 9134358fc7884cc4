"""Starts a command's next Node process ahead, so that a search need not wait for Node to boot.

A spare has loaded only flowsim, and waits for the answer to its hello. None of the user's code has
run, so it cannot disturb the run that is still going.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from flowsim.node.commands import NodeCommand
from flowsim.node.program import Program

# With an option of Node's, or any work for the shell, a command could act before it says hello.
_PLAIN_COMMAND = re.compile(r"node '?[\w./][\w./' =:,@-]*")

# Each is kept with the folder and the environment that it was started in.
_spares: ContextVar[dict[NodeCommand, tuple[Program, object]]] = ContextVar("spares")


@contextmanager
def starting_ahead() -> Iterator[None]:
    """Keeps a spare for each plain command that is run meanwhile."""
    token = _spares.set({})
    try:
        yield
    finally:
        for program, _ in _spares.get().values():
            program.kill()
        _spares.reset(token)


def keep_spare(command: NodeCommand) -> None:
    spares = _spares.get(None)
    if spares is not None and command not in spares and _PLAIN_COMMAND.fullmatch(command.line):
        program = Program(command.name)
        spares[command] = program, _surroundings()
        program.launch(command.line)


def take_spare(command: NodeCommand) -> Program | None:
    """Returns the command's spare, if it has one that will do, and starts another."""
    if command not in _spares.get({}):
        return None
    program, surroundings = _spares.get().pop(command)
    if surroundings != _surroundings():
        program.kill()
        return None
    keep_spare(command)
    return program


def _surroundings() -> object:
    return os.getcwd(), dict(os.environ)

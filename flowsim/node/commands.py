"""Reads `[NAME=]COMMAND`, which says how to start a Node application and what to call it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple

from flowsim.support.errors import InputError

JAVASCRIPT = Path(__file__).parent / "js"
SCRIPT_ENDINGS = (".js", ".cjs", ".mjs")
TYPESCRIPT_ENDINGS = (".ts", ".cts", ".mts")

_OLDEST_NODE = 20
_NAME = re.compile(r"\s*([\w.-]+)=")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*=")
# These ignore Node's options, so they would reach a real Redis.
_OTHER_RUNTIMES = ("bun", "bunx", "deno")


class NodeCommand(NamedTuple):
    name: str
    line: str  # for a POSIX shell


def is_script(file: str | os.PathLike[str]) -> bool:
    return os.fspath(file).endswith(SCRIPT_ENDINGS + TYPESCRIPT_ENDINGS)


def script_command(file: str | os.PathLike[str]) -> str:
    """The command that runs one JavaScript file."""
    path = os.fspath(file)
    if not Path(path).is_file():
        raise InputError(f"there is no file {path}. Check the path.")
    if path.endswith(TYPESCRIPT_ENDINGS):
        raise InputError(f"say how to run TypeScript, as in --node 'npx tsx {path}'.")
    return shlex.join(["node", f"./{path}" if path.startswith("-") else path])


def read_commands(given: Iterable[str | os.PathLike[str]]) -> list[NodeCommand]:
    """Read each command. One with no name is called after its script, numbered if need be."""
    parts = [
        _split(text) if isinstance(text, str) else ("", script_command(text)) for text in given
    ]
    taken = [name for name, _ in parts if name]
    for name in taken:
        if taken.count(name) > 1:
            raise InputError(f"two Node commands are named {name!r}. Give each its own name.")
    commands = []
    for name, line in parts:
        stem = _default_name(line)
        free = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        commands.append(NodeCommand(name or next(n for n in free if n not in taken), line))
        taken.append(commands[-1].name)
    if commands:
        check_for_node()
    return commands


def _split(text: str) -> tuple[str, str]:
    named = None if _VARIABLE.match(text.lstrip()) else _NAME.match(text)
    name, line = (named[1], text[named.end() :]) if named else ("", text)
    if is_script(line) and Path(line).is_file():
        return name, script_command(line)
    try:
        words = [word for word in shlex.split(line) if not _VARIABLE.match(word)]
    except ValueError as error:
        raise InputError(f"the Node command {text!r} cannot be read: {error}.") from None
    if not words:
        raise InputError(f"{text!r} has no command. Write one such as 'api=node dist/main.js'.")
    if len(shlex.split(line)) == 1 and is_script(words[0]):
        return name, script_command(words[0])
    if Path(words[0]).name in _OTHER_RUNTIMES:
        raise InputError(f"flowsim can run Node, and not {words[0]}. Use node, or npx tsx.")
    return name, line


def _default_name(line: str) -> str:
    scripts = list(filter(is_script, shlex.split(line)))
    return Path(scripts[-1]).stem if scripts else "node"


def check_version(version: str) -> None:
    if int(version.partition(".")[0]) < _OLDEST_NODE:
        raise InputError(f"this is Node {version}. Install Node {_OLDEST_NODE} or later.")


def check_for_node() -> None:
    if os.name != "posix":
        raise InputError("Node applications run on Linux and macOS. On Windows, use WSL.")
    if shutil.which("node") is None:
        raise InputError("there is no `node` on the PATH. Install Node 20 or later.")

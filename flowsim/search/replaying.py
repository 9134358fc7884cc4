"""Says how to replay a saved find, which holds no code."""

import inspect
import os
import shlex
from typing import Any, NamedTuple

from flowsim.scenario.running import Options

_UNKNOWN = "FILE.py:FUNCTION"


class ReplayAdvice(NamedTuple):
    options: list[str]  # of `flowsim run`
    python: str  # what to do if some function is in no file

    def command(self, file: str) -> str:
        return shlex.join(["flowsim", "run", file, *self.options])

    def advice(self, file: str) -> str:
        if not any(_UNKNOWN in option for option in self.options):
            return self.command(file)
        return f"{self.command(file)}; or in Python, {self.python}"


def how_to_replay(options: Options, builder: object, check: object) -> ReplayAdvice:
    words, arguments = [], []
    for queue, processor in (options.get("processors") or {}).items():
        words += ["--processor", f"{queue}={_reference(processor)}"]
        arguments = ["processors=..."]
    if app := options.get("app"):
        words += ["--app", _reference(app)]
        arguments.append("app=...")
    node = options.get("node") or ()
    for command in [node] if isinstance(node, str | os.PathLike) else node:
        words += ["--node", os.fspath(command)]
    for address in options.get("allow") or ():
        words += ["--allow", address]
    if scripts := options.get("bullmq"):
        words += ["--bullmq", os.fspath(scripts)]
    for option, function in ("--app", builder), ("--check", check):
        words += [option, _reference(function)] if function else []
    run = "find.replay()" if builder else f"flowsim.run({', '.join(['find.scenario', *arguments])})"
    return ReplayAdvice(words, f"check({run})" if check else run)


def _reference(function: Any) -> str:
    """As the command line names a function."""
    module, name = inspect.getmodule(function), getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not function:
        return _UNKNOWN
    if module.__package__ and module.__name__ != "__main__":
        return f"{module.__name__}:{name}"
    path = os.path.relpath(file)
    return f"{file if path.startswith('..') else path}:{name}"

"""Says how to replay a saved find, which holds no code."""

import inspect
import os
import shlex
from typing import Any, NamedTuple

from flowsim.scenario.running import Options


class ReplayAdvice(NamedTuple):
    options: list[str]  # of `flowsim run`
    python: str | None  # how to do it in Python, if some function cannot be named in a command

    def starting(self, start: str) -> "ReplayAdvice":
        return self._replace(options=[*self.options, "--start", start])

    def command(self, file: str) -> str:
        return shlex.join(["flowsim", "run", file, *self.options])

    def advice(self, file: str) -> str:
        if self.python is None:
            return self.command(file)
        return f"{self.command(file)}; or in Python, {self.python}"


def how_to_replay(options: Options, builder: object, check: object) -> ReplayAdvice:
    """The options that attach to a replay all that was attached to the search."""
    words, arguments, unnamed = [], [], []

    def reference(function: object) -> str:
        if (name := _name_in_a_command(function)) is None:
            unnamed.append(function)
        return name or "FILE.py:FUNCTION"

    for queue, processor in (options.get("processors") or {}).items():
        words += ["--processor", f"{queue}={reference(processor)}"]
        arguments = ["processors=..."]
    if app := options.get("app"):
        words += ["--app", reference(app)]
        arguments.append("app=...")
    node = options.get("node") or ()
    for command in [node] if isinstance(node, str | os.PathLike) else node:
        words += ["--node", os.fspath(command)]
    for address in options.get("allow") or ():
        words += ["--allow", address]
    if scripts := options.get("bullmq"):
        words += ["--bullmq", os.fspath(scripts)]
    for option, function in ("--app", builder), ("--check", check):
        words += [option, reference(function)] if function else []
    if not unnamed:
        return ReplayAdvice(words, None)
    run = "find.replay()" if builder else f"flowsim.run({', '.join(['find.scenario', *arguments])})"
    return ReplayAdvice(words, f"check({run})" if check else run)


def _name_in_a_command(function: Any) -> str | None:
    """FILE.py:FUNCTION or MODULE:FUNCTION. None for a function that cannot be imported."""
    module, name = inspect.getmodule(function), getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not function:
        return None
    if module.__package__ and module.__name__ != "__main__":
        return f"{module.__name__}:{name}"
    path = os.path.relpath(file)
    return f"{file if path.startswith('..') else path}:{name}"

"""Lua interpreters, shared by all runs so that each script is compiled once."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from flowsim.engine.base import Argument, Packed, RedisError, Reply, Script

# Redis embeds Lua 5.1. LuaJIT is the same language and faster, but its stack is smaller.
REFERENCE = "lua51"
FASTEST = "luajit21" if find_spec("lupa.luajit21") else REFERENCE

Runner = Callable[[Script, Sequence[str], Sequence[Argument]], Reply]

_MOST_LUA_ARGUMENTS = 1000


class Interpreter:
    def __init__(self, dialect: str) -> None:
        lupa = import_module(f"lupa.{dialect}")
        self._error = lupa.LuaError
        self._lua = lupa.LuaRuntime(register_eval=False, register_builtins=False)
        source = files(__package__).joinpath("runtime.lua").read_text("utf-8")
        runtime = self._lua.execute(source, lambda text: self._to_lua(json.loads(text)))
        self._compile = cache(lambda script: runtime.compile(script.name, script.source))
        self._connect = runtime.connect
        self._list = runtime.list
        self._strings = runtime.strings

    def connect(
        self, scalars: Mapping[str, Callable[..., Any]], lists: Mapping[str, Callable[..., Any]]
    ) -> Runner:
        """A function that runs scripts over these commands, grouped by their kind of reply."""
        commands = {**scalars, **{name: self._tabled(call) for name, call in lists.items()}}

        def protected_call(name: str, *args: Any) -> Any:
            try:
                return commands[name.upper()](*args)
            except RedisError as error:
                return self._to_lua({"err": str(error)})

        enter = self._connect(self._lua.table_from(commands), protected_call)
        to_list, compile_script, convert = self._list, self._compile, self._argument

        def run(script: Script, keys: Sequence[str], args: Sequence[Argument]) -> Reply:
            argv = to_list(*[arg if type(arg) is str else convert(arg) for arg in args])
            try:
                reply = enter(compile_script(script), to_list(*keys), argv)
            except self._error as error:
                raise RedisError(f"ERR {str(error).splitlines()[0]}") from None
            return reply if type(reply) in (str, int) else self._reply(reply)

        return run

    def _tabled(self, command: Callable[..., list[Any]]) -> Callable[..., Any]:
        short, long = self._list, self._lua.table_from

        def call(*args: Any) -> Any:
            reply = command(*args)
            return short(*reply) if len(reply) < _MOST_LUA_ARGUMENTS else long(reply)

        return call

    def _argument(self, argument: Argument) -> Any:
        if not isinstance(argument, Packed):
            return str(argument)
        if argument.encoded is None:
            argument.encoded = self._to_lua(argument.value)
        return argument.encoded

    def _to_lua(self, value: Any) -> Any:
        if type(value) is list and len(value) < _MOST_LUA_ARGUMENTS:
            return self._list(*[self._argument(v) if type(v) is Packed else v for v in value])
        if isinstance(value, dict | list):
            return self._lua.table_from(value, recursive=True)
        return value

    def _reply(self, value: Any) -> Reply:
        """Convert a script's return value as Redis does."""
        if value is None or value is False:
            return None
        if isinstance(value, int | float):
            return int(value)
        if strings := self._strings(value):
            return list(strings)
        items = [value[index] for index in range(1, len(value) + 1)]
        return [item if type(item) in (str, int) else self._reply(item) for item in items]


interpreter = cache(Interpreter)

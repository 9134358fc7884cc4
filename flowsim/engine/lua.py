"""Lua interpreters, shared by all runs so that each script is compiled once."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import orjson

from flowsim.engine.base import Argument, KeyPattern, RedisError, Reply, Script, ScriptCall

# Redis embeds Lua 5.1. LuaJIT is the same language and faster, but its stack is smaller.
REFERENCE = "lua51"
FASTEST = "luajit21" if find_spec("lupa.luajit21") else REFERENCE

_MOST_VALUES_ON_THE_STACK = 1000
_PLAIN = frozenset([str, int])


def lua_source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


class Exchange:
    """What the scripts over one store share on the Python side."""

    def __init__(self) -> None:
        self.held_hash: dict[str, str] | None = None  # left by a script that forwards one
        self.last_library: Any = None  # None if something else may have written since


class Interpreter:
    def __init__(self, dialect: str) -> None:
        lupa = import_module(f"lupa.{dialect}")
        self._error = lupa.LuaError
        self._lua = lupa.LuaRuntime(
            register_eval=False, register_builtins=False, unpack_returned_tuples=True
        )
        msgpack = self._lua.execute(lua_source("cmsgpack.lua"))
        self._runtime = self._lua.execute(lua_source("runtime.lua"), self._decode_json, msgpack)
        self._compile = cache(lambda script: self._runtime.compile(script.name, script.source))

    def library(
        self, commands: Mapping[str, Callable[..., Any]], replies: Mapping[str, Any]
    ) -> Any:
        """The `redis` table for these commands, given the type that each replies with."""

        def protected_call(name: str, *args: Any) -> Any:
            try:
                reply = commands[name.upper()](*args)
            except RedisError as error:
                reply = {"err": str(error)}
            return self._to_lua(reply)

        spread = {
            name: self._spreading(command) if replies[name] is list else command
            for name, command in commands.items()
        }
        lists = [name for name in commands if replies[name] in (list, tuple)]
        table = self._lua.table_from
        return self._runtime.library(table(spread), table(lists), protected_call)

    def prepare(
        self, script: Script, library: Any, keys: Sequence[KeyPattern], exchange: Exchange
    ) -> ScriptCall:
        fixed = [key if isinstance(key, str) else "" for key in keys]
        slots = [[at, *key] for at, key in enumerate(keys, 1) if not isinstance(key, str)]
        tables = self._to_lua(fixed), self._to_lua(slots)
        enter = self._runtime.prepare(self._compile(script), library, *tables, script.forwards_hash)

        forget_answers = library.forget

        def call(subject_and_args: Sequence[Argument]) -> Reply:
            if exchange.last_library is not library:
                exchange.last_library = library
                forget_answers()
            try:
                reply = enter(*subject_and_args)
            except self._error as error:
                raise RedisError(f"ERR {str(error).splitlines()[0]}") from None
            if (held := exchange.held_hash) is not None:
                exchange.held_hash = None
                return [held, *reply[2:]]
            if type(reply) is tuple:
                return [item if type(item) in _PLAIN else self._reply(item) for item in reply[1:]]
            return reply if type(reply) in _PLAIN else self._reply(reply)

        return call

    def _spreading(self, command: Callable[..., list[Any]]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            items = command(*args)
            return tuple(items) if len(items) < _MOST_VALUES_ON_THE_STACK else self._to_lua(items)

        return call

    def _decode_json(self, text: str) -> Any:
        return self._to_lua(orjson.loads(text))

    def _to_lua(self, value: Any) -> Any:
        if isinstance(value, dict | list | tuple):
            return self._lua.table_from(value, recursive=True)
        return value

    def _reply(self, value: Any) -> Reply:
        """Convert a script's return value as Redis does."""
        if value is None or value is False:
            return None
        if isinstance(value, int | float):
            return int(value)
        items = (value[index] for index in range(1, len(value) + 1))
        return [item if type(item) in _PLAIN else self._reply(item) for item in items]


interpreter = cache(Interpreter)

"""Lua interpreters, shared by all runs so that each script is compiled once."""

from collections.abc import Callable, Collection, Mapping, Sequence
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

    def library(self, commands: Mapping[str, Callable[..., Any]], lists: Collection[str]) -> Any:
        """The `redis` table for these commands, of which those in `lists` reply with a list."""

        def protected_call(name: str, *args: Any) -> Any:
            try:
                reply = commands[name.upper()](*args)
            except RedisError as error:
                reply = {"err": str(error)}
            return self._to_lua(reply)

        spread = {name: self._spreading(commands[name]) for name in lists}
        table = self._lua.table_from
        return self._runtime.library(table(commands), table(spread), protected_call)

    def prepare(
        self, script: Script, library: Any, keys: Sequence[KeyPattern], held: list[dict[str, str]]
    ) -> ScriptCall:
        """`held` is where the library leaves the hash that a script forwards."""
        fixed = [key if isinstance(key, str) else "" for key in keys]
        slots = [[at, *key] for at, key in enumerate(keys, 1) if not isinstance(key, str)]
        enter = self._runtime.prepare(
            self._compile(script),
            library,
            self._to_lua(fixed),
            self._to_lua(slots),
            script.forwards_hash,
        )

        def call(*subject_and_args: Argument) -> Reply:
            try:
                reply = enter(*subject_and_args)
            except self._error as error:
                raise RedisError(f"ERR {str(error).splitlines()[0]}") from None
            if held:
                return [held.pop(), *reply[2:]]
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
        if isinstance(value, dict | list):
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

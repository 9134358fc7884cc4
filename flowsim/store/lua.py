"""Lua interpreters, shared by all runs so that each script is compiled once."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, Literal

import orjson

from flowsim.store.base import Argument, KeyPattern, RedisError, Reply, Script, ScriptCall

# Redis embeds Lua 5.1. LuaJIT is the same language and faster, but its stack is smaller.
REFERENCE = "lua51"
FASTEST = "luajit21" if find_spec("lupa.luajit21") else REFERENCE

_MOST_VALUES_ON_THE_STACK = 1000
_PLAIN = frozenset([str, int])

# Comments and function definitions. Making those afresh is a tenth of a script's time.
_DEFINITIONS = re.compile(
    r"""(?: --\[\[ .*? \]\] | --[^\n]*\n | \s | local\ rcall\ =\ redis\.call;?\n
          | local\ (?:function\ |\w+\ =\ function\b) .*? \nend\n )*+""",
    re.DOTALL | re.VERBOSE,
)


def lua_source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


# A command, and what it is like: it replies with a `value`, a `short list`, a `list` or `any` of
# those, or it is an XADD that takes only an `entry`'s first three values.
Binding = tuple[Callable[..., Any], Literal["value", "short list", "list", "any", "entry"]]


class Exchange:
    """What the scripts over one store share on the Python side."""

    def __init__(self, find_command: Callable[[str], Binding]) -> None:
        """It must give a new object each time: lupa may mix up one that it is given twice."""
        self.find_command = find_command
        self.spares_repeats = False
        # If a store has HOLD, it is used for an HGETALL whose reply a script only passes on,
        # and leaves a copy here.
        self.held_hashes: list[dict[str, str]] | None = None
        self.libraries: dict[Interpreter, Any] = {}  # each interpreter's `redis` table
        self.last_library: Any = None  # None if something else may have written since


class Interpreter:
    def __init__(self, dialect: str) -> None:
        lupa = import_module(f"lupa.{dialect}")
        self._error = lupa.LuaError
        self._lua = lupa.LuaRuntime(
            encoding="utf8",
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
        )
        msgpack = self._lua.execute(lua_source("cmsgpack.lua"))
        self._runtime = self._lua.execute(lua_source("runtime.lua"), self._decode_json, msgpack)
        self._compile = cache(self._compiled)

    def prepare(self, script: Script, keys: Sequence[KeyPattern], exchange: Exchange) -> ScriptCall:
        if self not in exchange.libraries:
            exchange.libraries[self] = self._library(exchange)
        library, held = exchange.libraries[self], exchange.held_hashes
        parts = [key if type(key) is str else self._lua.table(*key) for key in keys]
        forwards_hash = script.forwards_hash and held is not None
        enter = self._runtime.prepare(self._compile(script), library, forwards_hash, *parts)
        forget_answers = library.forget

        def call(subject_and_args: Sequence[Argument]) -> Reply:
            if exchange.last_library is not library:
                exchange.last_library = library
                forget_answers()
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

    def _library(self, exchange: Exchange) -> Any:
        find = exchange.find_command

        def find_command(name: str) -> tuple[Any, str]:
            command, kind = find(name.upper())
            if kind == "any":
                return lambda *args: self._to_lua(command(*args)), kind
            return self._spreading(command) if kind == "list" else command, kind

        def error_reply(error: BaseException) -> str:
            if not isinstance(error, RedisError):
                raise error
            return str(error)

        return self._runtime.library(find_command, error_reply, exchange.spares_repeats)

    def _compiled(self, script: Script) -> Any:
        rest = _DEFINITIONS.sub("", script.source, count=1)
        return self._runtime.compile(script.name, script.source.removesuffix(rest), rest)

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

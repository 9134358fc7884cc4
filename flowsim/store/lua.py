"""Lua interpreters, shared by all runs so that each script is compiled once."""

import operator
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from hashlib import sha1
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, Final

import orjson

from flowsim.store.base import KeyPattern, RedisError, Reply, Script, Status, to_raw, to_text
from flowsim.store.keyspace import UnsupportedError

# Redis embeds Lua 5.1. LuaJIT is the same language and faster, but its stack is smaller.
REFERENCE: Final = "lua51"
FASTEST: Final = "luajit21" if find_spec("lupa.luajit21") else REFERENCE

_MOST_VALUES_ON_THE_STACK: Final = 1000
_MOST_COMPILED_SCRIPTS: Final = 2000


def lua_source(name: str) -> str:
    return files("flowsim.store").joinpath(name).read_text("utf-8")


def digest(raw: str) -> str:
    """The name by which Redis knows a script."""
    return sha1(raw.encode("latin-1"), usedforsecurity=False).hexdigest()


def _int32(number: float) -> int:
    return (int(number) + 2**31) % 2**32 - 2**31


def _bit_library() -> dict[str, Callable[..., object]]:
    def combining(operation: Callable[[int, int], int]) -> Callable[..., int]:
        return lambda *numbers: reduce(operation, [_int32(float(each)) for each in numbers])

    return {
        "band": combining(operator.and_),
        "bor": combining(operator.or_),
        "bxor": combining(operator.xor),
        "tobit": combining(operator.or_),
        "bnot": lambda number: ~_int32(number),
        "lshift": lambda number, by: _int32(_int32(number) << by % 32),
        "rshift": lambda number, by: _int32(_int32(number) % 2**32 >> by % 32),
        "arshift": lambda number, by: _int32(number) >> by % 32,
        "tohex": lambda number, digits=8: f"{_int32(number) % 2**32:08x}"[-digits:],
    }


class Interpreter:
    def __init__(self, dialect: str) -> None:
        lupa = import_module(f"lupa.{dialect}")
        lua = lupa.LuaRuntime(
            encoding="latin1",
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
        )
        self._is_table: Callable[[object], bool] = lambda value: lupa.lua_type(value) == "table"
        self.table: Callable[..., Any] = lua.table
        self.table_from: Callable[[Any], Any] = lua.table_from
        self._null = lua.eval("newproxy()")
        cjson = lua.execute(lua_source("cjson.lua"), self._decode_json, self._null)
        cmsgpack, bit = lua.execute(lua_source("cmsgpack.lua")), lua.table_from(_bit_library())
        self.runtime = lua.execute(lua_source("runtime.lua"), cjson, cmsgpack, bit, digest)
        self._export: Callable[[Any], Any] = self.runtime.export
        self.compile = lru_cache(_MOST_COMPILED_SCRIPTS)(self._compile)

    def to_lua(self, reply: Reply) -> Any:
        """A command's reply, as Redis gives it to a script."""
        if isinstance(reply, list):
            return self.table_from([self.to_lua(item) for item in reply])
        if isinstance(reply, RedisError | Status):
            return self.table_from({"ok" if isinstance(reply, Status) else "err": str(reply)})
        return False if reply is None else reply

    def from_lua(self, exported: Any, as_text: bool) -> Reply:
        """A script's return value, as Redis gives it to a client."""
        if type(exported) is str:
            return to_text(exported) if as_text else exported
        if type(exported) is int:
            return exported
        if type(exported) is not tuple:
            if isinstance(exported, float) or exported is True:
                return int(exported) if abs(exported) < 2**63 else -(2**63)
            if exported and self._is_table(exported):
                return self.from_lua(self._export(exported), as_text)
            return None
        kind = exported[0]
        if kind == "items":
            return [self.from_lua(item, as_text) for item in exported[1:]]
        if kind == "table":
            return [self.from_lua(exported[1][at + 1], as_text) for at in range(exported[2])]
        text = to_text(exported[1]) if as_text else exported[1]
        if kind == "strings":
            return text.split("\0")
        return Status(text) if kind == "status" else RedisError(text)

    def _compile(self, name: str, raw_source: str) -> Any:
        if raw_source.startswith("#!lua"):
            raw_source = f"--{raw_source}"
        compiled = self.runtime.compile(name, raw_source.encode("latin-1"))
        if type(compiled) is tuple:
            raise RedisError(f"ERR Error compiling script (new function): {compiled[1]}")
        return compiled

    def _decode_json(self, raw: object) -> Any:
        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return self.table_from({to_raw(key): convert(value[key]) for key in value})
            if isinstance(value, list):
                return self.table_from([convert(item) for item in value])
            if value is None:
                return self._null
            return to_raw(value) if isinstance(value, str) else value

        try:
            return convert(orjson.loads(str(raw).encode("latin-1")))
        except orjson.JSONDecodeError as error:
            raise RedisError(f"ERR Expected value but found invalid token: {error}") from None


interpreter: Final = cache(Interpreter)

# Gives the function of a command and the kind of its reply, or None if it has no quick form.
FindCommand = Callable[[str], tuple[Callable[..., Any], str] | None]


class Library:
    """What the scripts of one store share in one interpreter."""

    def __init__(
        self,
        dialect: str,
        find_command: FindCommand,
        run_slowly: Callable[[list[str]], Reply],
        may_cache: bool,
    ) -> None:
        self.lua = lua = interpreter(dialect)
        self._loaded: dict[Script, Callable[[Any, Any], Any]] = {}

        # lupa may mix up an object that it is given twice, so these and the commands are new.
        def bind(name: str) -> tuple[Any, str]:
            command, kind = find_command(name) or (None, "")
            if command is None or kind in ("value", "status"):
                return command, kind

            def shaped(*args: str) -> Any:
                reply = command(*args)
                if kind != "nested" and len(reply) < _MOST_VALUES_ON_THE_STACK:
                    return tuple(reply)
                return lua.to_lua(reply)

            return shaped, kind

        def recover(problem: object, *words: str) -> Any:
            """`problem` is what the quick form of the command raised, if it has one."""
            if not problem or isinstance(problem, UnsupportedError | TypeError):
                try:
                    return lua.to_lua(run_slowly(list(words)))
                except RedisError as error:
                    problem = error
            if isinstance(problem, str):
                problem = RedisError(f"ERR {problem}")
            if isinstance(problem, BaseException) and not isinstance(problem, RedisError):
                raise problem
            return lua.to_lua(problem)

        self._library = lua.runtime.library(bind, recover, may_cache)
        self.clear_cache: Callable[[], None] = self._library.clear_cache

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> Callable[..., Any]:
        """A function of the job id and the arguments. Pass what it returns to `from_lua`."""
        patterns = [
            to_raw(key) if isinstance(key, str) else self.lua.table(*map(to_raw, key))
            for key in keys
        ]
        compiled = self.lua.compile(script.name, to_raw(script.source))
        call: Callable[..., Any] = self._library.prepare(compiled, *patterns)
        return call

    def run(self, script: Script, keys: list[str], args: list[str]) -> Reply:
        """For a script whose source, keys, arguments and reply are raw."""
        lua = self.lua
        if (call := self._loaded.get(script)) is None:
            call = self._library.load(lua.compile(script.name, script.source))
            self._loaded[script] = call
        return lua.from_lua(call(lua.table_from(keys), lua.table_from(args)), False)

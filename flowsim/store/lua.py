"""Lua interpreters, shared by all runs so that each script is compiled once."""

import ctypes
import operator
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from hashlib import sha1
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from types import MethodType
from typing import Any, Final

import orjson

from flowsim.store.base import KeyPattern, RedisError, Reply, Script, Status
from flowsim.store.commands import COMMANDS
from flowsim.store.definitions import split_definitions
from flowsim.store.keyspace import Keyspace, UnsupportedError
from flowsim.store.meter import Meter
from flowsim.store.raw import to_raw, to_text

# Redis embeds Lua 5.1. LuaJIT is the same language and faster, but its stack is smaller.
REFERENCE: Final = "lua51"
FASTEST: Final[str] = "luajit21" if find_spec("lupa.luajit21") else REFERENCE
# fakeredis loads Lua 5.1's symbols for the whole process, and a LuaJIT that is loaded after that
# turns into Lua 5.1.
import_module(f"lupa.{FASTEST}")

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


def _python_api(source: str) -> dict[str, int]:
    """The addresses that `direct.lua` needs."""
    functions = {
        name: getattr(ctypes.pythonapi, name) for name in re.findall(r'api\("(\w+)', source)
    }
    addresses = {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}
    objects = {"None": id(None)} | {kind.__name__: id(kind) for kind in (int, str, bytes, list)}
    # An object's header ends with its type.
    return (
        addresses
        | objects
        | {"type_offset": sys.getsizeof(object()) - ctypes.sizeof(ctypes.c_void_p)}
    )


class Interpreter:
    def __init__(self, dialect: str) -> None:
        lupa = import_module(f"lupa.{dialect}")
        lua = lupa.LuaRuntime(
            encoding="latin1",
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
        )

        def load(name: str) -> Any:
            return lua.globals().loadstring(lua_source(name), f"={name}")

        self._is_table: Callable[[object], bool] = lambda value: lupa.lua_type(value) == "table"
        self.table: Callable[..., Any] = lua.table
        self.table_from: Callable[[Any], Any] = lua.table_from
        self._null = lua.eval("newproxy()")
        cjson = load("cjson.lua")(self._decode_json, self._null)
        cmsgpack, bit = load("cmsgpack.lua")(), lua.table_from(_bit_library())
        self.is_direct: bool = lua.eval("jit") is not None
        direct = None
        if self.is_direct:
            source = lua_source("direct.lua")
            bind = lua.eval(
                "function(chunk, api) return function(...) return chunk(api, ...) end end"
            )
            direct = bind(load("direct.lua"), lua.table_from(_python_api(source)))
        self.runtime = load("runtime.lua")(cjson, cmsgpack, bit, digest, direct)
        self.compile = lru_cache(_MOST_COMPILED_SCRIPTS)(self._compile)

    def to_lua(self, reply: Reply) -> Any:
        """A command's reply, as Redis gives it to a script."""
        if isinstance(reply, list):
            return self.table_from([self.to_lua(item) for item in reply])
        if isinstance(reply, RedisError | Status):
            return self.table_from({"ok" if isinstance(reply, Status) else "err": str(reply)})
        return False if reply is None else reply

    def from_lua(self, value: Any, as_text: bool) -> Reply:
        """A script's return value, as Redis gives it to a client."""
        if type(value) is str:
            return to_text(value) if as_text else value
        if value is None or value is False:
            return None
        if isinstance(value, int | float):
            return int(value) if abs(value) < 2**63 else -(2**63)
        if not self._is_table(value):
            return None
        for field, kind in (("err", RedisError), ("ok", Status)):
            if type(value[field]) is str:
                return kind(self.from_lua(value[field], as_text))
        items: list[Reply] = []
        while (item := value[len(items) + 1]) is not None:
            items.append(self.from_lua(item, as_text))
        return items

    def _compile(self, name: str, raw_source: str) -> Any:
        if raw_source.startswith("#!lua"):
            raw_source = f"--{raw_source}"
        compiled = self.runtime.compile(name, *split_definitions(raw_source, self.runtime.compiles))
        if type(compiled) is tuple:
            raise RedisError(f"ERR Error compiling script (new function): {compiled[1]}")
        return compiled

    def _decode_json(self, raw: object) -> Any:
        try:
            return self._from_json(orjson.loads(str(raw).encode("latin-1")))
        except orjson.JSONDecodeError as error:
            raise RedisError(f"ERR Expected value but found invalid token: {error}") from None

    def _from_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self.table_from({to_raw(key): self._from_json(value[key]) for key in value})
        if isinstance(value, list):
            return self.table_from([self._from_json(item) for item in value])
        if value is None:
            return self._null
        return to_raw(value) if isinstance(value, str) else value


interpreter: Final = cache(Interpreter)


class Library:
    """What the scripts of one store share in one interpreter."""

    def __init__(
        self,
        dialect: str,
        keyspace: Keyspace,
        meter: Meter | None,
        run: Callable[[list[str]], Reply],
    ) -> None:
        lua = interpreter(dialect)
        self.lua = lua
        self._loaded: dict[Script, Callable[..., Any]] = {}
        # Where `direct.lua` finds a script's input, and where it leaves the reply, or what a
        # command has raised.
        self._given: list[object] = [None]
        handed_over: list[Any] = []
        self._handed_over = handed_over
        # Lua has only the addresses of these, so they are kept alive here.
        callables: list[object] = []
        self._callables = callables

        # lupa may mix up an object that it is given twice, so these two are new for each library.
        def find_command(name: str) -> int | None:
            if (spec := COMMANDS.get(name.upper())) is None:
                return None
            command = MethodType(spec.function, keyspace)
            callables.append(
                command if meter is None else partial(meter.run, name.upper(), command)
            )
            return id(callables[-1])

        def run_command(name: str, *args: Any) -> Any:
            words = list(args[0].values() if args and type(args[0]) is not str else args)
            if handed_over:
                # These are raised before any change, so the command can be tried again.
                error = handed_over.pop()
                if not isinstance(error, RedisError | UnsupportedError | TypeError):
                    raise error
            elif meter is not None:
                meter.count(name.upper(), words)
            try:
                return lua.to_lua(run([name.upper(), *words]))
            except RedisError as refusal:
                return lua.to_lua(refusal)

        self._library = lua.runtime.library(
            find_command, run_command, id(self._given), id(handed_over)
        )

    def call(self, entry: Callable[..., Any], given: list[Any], as_text: bool) -> Reply:
        """`given` has raw strings and bytes. `as_text` asks for a reply in ordinary text."""
        lua = self.lua
        if lua.is_direct:
            self._given[0] = given
            returned = entry()
        else:
            returned = entry(lua.table_from(given))
        return self._handed_over.pop() if self._handed_over else lua.from_lua(returned, as_text)

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> Callable[..., Any]:
        """An entry for `call`, whose input is the job id and then the arguments."""
        patterns = [
            to_raw(key) if isinstance(key, str) else self.lua.table(*map(to_raw, key))
            for key in keys
        ]
        compiled = self.lua.compile(script.name, to_raw(script.source))
        entry: Callable[..., Any] = self._library.prepare(compiled, *patterns)
        return entry

    def run(self, script: Script, words: list[str]) -> Reply:
        """For a script whose source, input and reply are raw. `words` follow it in an EVAL."""
        if (entry := self._loaded.get(script)) is None:
            entry = self._library.load(self.lua.compile(script.name, script.source))
            self._loaded[script] = entry
        return self.call(entry, words, False)

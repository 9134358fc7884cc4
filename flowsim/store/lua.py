"""Lua interpreters, shared by all runs so that each script is compiled once."""

import ctypes
import operator
import re
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from hashlib import sha1
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any, Final

import orjson

from flowsim.store.base import USER_SCRIPT, KeyPattern, RedisError, Reply, Script, Status
from flowsim.store.blocking_reads import NOT_IN_SCRIPTS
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
_SHARED_ITEMS: Final = 3  # the length of a script call's list before Lua appends to it
_PRIME: Final = 2**31 - 1  # the modulus of the Lehmer generator behind math.random

Entry = Callable[..., Any]  # the Lua function that runs one script

_under_way: Final[dict[int, list[Any]]] = {}  # the list of each script call, by its address


def lua_source(name: str) -> str:
    return files("flowsim.store").joinpath(name).read_text("utf-8")


def digest(raw: str) -> str:
    """The SHA-1 by which Redis knows a script."""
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
    """The addresses of the C functions and Python objects that `direct.lua` uses."""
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
    """A Lua interpreter with Redis's libraries, and the scripts that it has compiled."""

    def __init__(self, dialect: str, is_metered: bool) -> None:
        """With `is_metered`, commands take a Meter in place of a Keyspace."""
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
        self.table_from: Callable[[Any], Any] = lua.table_from
        self._null = lua.eval("newproxy()")
        cjson = load("cjson.lua")(self._decode_json, self._null)
        cmsgpack, bit = load("cmsgpack.lua")(), lua.table_from(_bit_library())
        self.is_direct: bool = lua.eval("jit") is not None
        # Lua has only the addresses of these, so they are kept alive here.
        self._commands = {
            name: partial(_metered, name, command) if is_metered else command
            for name, command in COMMANDS.items()
            if name not in NOT_IN_SCRIPTS
        }
        direct = None
        if self.is_direct:
            bind = lua.eval("function(f, a, b) return function(...) return f(a, b, ...) end end")
            api = _python_api(lua_source("direct.lua"))
            addresses = {name: id(command) for name, command in self._commands.items()}
            direct = bind(load("direct.lua"), lua.table_from(api), lua.table_from(addresses))
        callbacks = digest, _run_command, _random
        self._runtime = load("runtime.lua")(cjson, cmsgpack, bit, *callbacks, direct)
        self._compiled = lru_cache(_MOST_COMPILED_SCRIPTS)(self._compile)
        self.load: Callable[[Script], Entry] = lru_cache(_MOST_COMPILED_SCRIPTS)(self._load)
        self.prepare: Callable[[Script, tuple[KeyPattern, ...]], Entry] = lru_cache(
            _MOST_COMPILED_SCRIPTS
        )(self._prepare)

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

    def _load(self, script: Script) -> Entry:
        """Compiles a raw script for EVAL's input: the key count, the keys and the arguments."""
        entry: Entry = self._runtime.load(self._compiled(script.name, script.source))
        return entry

    def _prepare(self, script: Script, keys: tuple[KeyPattern, ...]) -> Entry:
        """Compiles a script with fixed keys. Its input is the job id and then the arguments."""
        patterns = [
            to_raw(key) if isinstance(key, str) else self.table_from(list(map(to_raw, key)))
            for key in keys
        ]
        compiled = self._compiled(script.name, to_raw(script.source))
        entry: Entry = self._runtime.prepare(compiled, *patterns)
        return entry

    def _compile(self, name: str, raw_source: str) -> Any:
        if raw_source.startswith("#!lua"):
            raw_source = f"--{raw_source}"
        definitions, rest = "", raw_source
        if name != USER_SCRIPT:
            definitions, rest = split_definitions(raw_source, self._runtime.stands_alone)
        compiled = self._runtime.compile(name, definitions, rest)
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


class ScriptRunner:
    """Runs scripts on one store. Lua sees it only during a call, and so never keeps it alive."""

    def __init__(
        self,
        dialect: str,
        keyspace: Keyspace,
        meter: Meter | None,
        run: Callable[[list[str]], Reply],
        may_bypass_run: Callable[[], bool],
    ) -> None:
        self.lua: Interpreter = interpreter(dialect, meter is not None)
        self._target = keyspace if meter is None else meter
        self._meter = meter
        self._run = run
        self._may_bypass_run = may_bypass_run
        self.random_state = 1

    def call(self, entry: Entry, given: list[Any], as_text: bool) -> Reply:
        """Runs a script on raw strings and bytes. With `as_text`, the reply is ordinary text."""
        lua = self.lua
        # Lua gets the address of this list, to which `direct.lua` appends the reply or an error.
        # The second item is the keyspace or meter that commands run on directly. If it is None,
        # every command goes through `run_command`.
        shared = [given, self._target if self._may_bypass_run() else None, self]
        address = id(shared)
        _under_way[address] = shared
        try:
            returned = entry(address) if lua.is_direct else entry(address, lua.table_from(given))
        finally:
            del _under_way[address]
        return shared.pop() if len(shared) > _SHARED_ITEMS else lua.from_lua(returned, as_text)

    def run_command(self, name: str, words: list[str], error: BaseException | None) -> Any:
        """Runs a script's command. `error` is what it raised, if `direct.lua` tried it first."""
        if error is None and self._meter is not None:
            self._meter.count(name, words)
        # The errors listed here are raised before any change, so the command can be run again.
        if error is not None and not isinstance(error, RedisError | UnsupportedError | TypeError):
            raise error
        try:
            return self.lua.to_lua(self._run([name, *words]))
        except RedisError as refusal:
            return self.lua.to_lua(refusal)

    def random(self, seed: float | None) -> float:
        state = self.random_state * 48271 if seed is None else int(seed) % (_PRIME - 1) + 1
        self.random_state = state % _PRIME
        return self.random_state / _PRIME


def _run_command(address: int, name: str, *args: Any) -> Any:
    shared = _under_way[address]
    words = list(args[0].values() if args and type(args[0]) is not str else args)
    error = shared.pop() if len(shared) > _SHARED_ITEMS else None
    return shared[2].run_command(name.upper(), words, error)


def _random(address: int, seed: float | None = None) -> Any:
    return _under_way[address][2].random(seed)


def _metered(name: str, command: Callable[..., Any], meter: Meter, *args: str) -> Any:
    meter.count(name, args)
    return command(meter.keyspace, *args)

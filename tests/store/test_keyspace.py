"""The in-process Redis, and the prelude, against a real Redis."""

import json
import time
import uuid

import msgpack
import pytest
import redis
from helpers import FOR_ANY_ENGINE
from hypothesis import given, settings
from hypothesis import strategies as st
from redis_commands import ARGUMENTS, FILLERS, flattened, sequences

import flowsim
from flowsim.client.scripts import commands_in, installed_scripts, node_scripts
from flowsim.store import lua, open_engine
from flowsim.store.base import RedisError, Script
from flowsim.store.commands import COMMANDS
from flowsim.store.memory import MemoryEngine

DIALECTS = sorted({lua.REFERENCE, lua.FASTEST})


# Each command is sent from Lua, as BullMQ's are. Stream ids and time left depend on the clock.
PLAY = """
local replies = {}
for at, command in ipairs(cmsgpack.unpack(ARGV[1])) do
  local name = command[1]
  for index = 2, (name == "DEL" or name == "RENAME" or name == "RPOPLPUSH") and 3 or 2 do
    command[index] = ARGV[2] .. command[index]
  end
  local reply = redis.pcall(unpack(command))
  if type(reply) == "table" and reply.err then reply = "error: " .. reply.err
  elseif type(reply) == "table" and reply.ok then reply = reply.ok
  elseif name == "XADD" then reply = "an id"
  elseif name == "PTTL" then reply = math.min(reply, 1)
  end
  replies[at] = reply
end
return replies
"""


@pytest.fixture(scope="module")
def server(redis_url):
    with redis.Redis.from_url(redis_url, decode_responses=True, protocol=2) as client:
        yield client


def in_our_order(command, reply):
    if command[0] == "SMEMBERS" and isinstance(reply, list):
        return sorted(reply)
    if command[0] == "HGETALL" and isinstance(reply, list):
        return flattened(sorted(zip(reply[::2], reply[1::2], strict=True)))
    return reply


@pytest.mark.parametrize("family", [name for name in ARGUMENTS if name != "any"])
@settings(max_examples=50)
@given(data=st.data())
def test_commands_reply_as_redis_does(family, server, redis_url, data):
    drawn = data.draw(sequences(family))
    commands = FILLERS + drawn
    keys = sorted({command[1] for command in commands})
    packed = msgpack.packb(commands)
    replies = server.eval(PLAY, 0, packed, f"{uuid.uuid4()}:")
    expected = [(c, in_our_order(c, reply)) for c, reply in zip(commands, replies, strict=True)]
    for engine in [*map(MemoryEngine, DIALECTS), open_engine(redis_url)]:
        got = engine.prepare(Script("play", PLAY), keys)(["", packed, ""])
        engine.close()
        assert list(zip(commands, got, strict=True)) == expected


@pytest.mark.parametrize("path", FOR_ANY_ENGINE[::3], ids=lambda path: path.name)
def test_every_engine_logs_the_same_writes(path, redis_url, monkeypatch):
    def comparable(value):  # each cjson writes keys in an order of its own
        if isinstance(value, dict):
            return {name: comparable(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [comparable(item) for item in value]
        return json.loads(value) if value.startswith('{"') else value

    class Watched:
        def __init__(self, name):
            self.engine = open_engine(name)

        def __getattr__(self, name):
            return getattr(self.engine, name)

        def prepare(self, *script):
            def call(args):
                reply = prepared(args)
                lists = ("fields", "deleted_fields", "entries", "changes")
                logs[-1].append({name: comparable(getattr(self.log, name)) for name in lists})
                return reply

            prepared = self.engine.prepare(*script)
            return call

    logs = []
    monkeypatch.setattr("flowsim.simulation.simulation.open_engine", Watched)
    for engine in ("memory", "fakeredis", redis_url):
        logs.append([])
        flowsim.run(path, engine=engine)
    assert logs[0] == logs[1] == logs[2]
    assert any(log["entries"] for log in logs[0])


def test_the_keyspace_has_every_command_that_the_scripts_use(npm_bullmq):
    for scripts in (installed_scripts(), node_scripts(npm_bullmq)):
        used = set().union(*(commands_in(script.source) for script, _ in scripts.by_name.values()))
        assert {"HSET", "RPOPLPUSH", "LPOS"} <= used <= set(COMMANDS)


def test_a_key_expires_at_its_deadline(engine):
    store = open_engine(engine)
    store.set_time(1000)
    store.command("SET", "lock", "token", "PX", 500)
    time.sleep(0.01)  # real time must not count
    store.set_time(1499)
    assert store.commands([("PTTL", "lock"), ("GET", "lock")]) == [1, "token"]
    store.set_time(1500)
    assert store.commands([("PTTL", "lock"), ("GET", "lock")]) == [-2, None]
    store.close()


def test_a_failing_script_keeps_its_writes(engine):
    store = open_engine(engine)
    script = Script("half", 'redis.call("LPUSH", KEYS[1], "x"); redis.call("HGET", KEYS[1], "f")')
    with pytest.raises(RedisError, match="WRONGTYPE"):
        store.prepare(script, ["list"])([""])
    assert store.command("LLEN", "list") == 1
    assert store.log.changes == [("list", "x")]
    store.close()


text = st.text(st.characters(exclude_categories=["Cs"]), max_size=300)
numbers = st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False)
documents = st.recursive(
    st.booleans() | numbers | text,
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(text, inner, max_size=20),
)

# Writes a Lua value out exactly, without cjson.
DESCRIBE = """
local function describe(value)
  if type(value) == "number" then return string.format("%.17g", value) end
  if type(value) ~= "table" then return type(value) .. " " .. tostring(value) end
  local parts = {}
  for key, item in pairs(value) do parts[#parts + 1] = {describe(key), describe(item)} end
  return parts
end
"""


def on_each_lua(server, source, argument, canonical):
    real = canonical(server.eval(source, 0, argument))
    for dialect in DIALECTS:
        assert (
            canonical(MemoryEngine(dialect).prepare(Script("x", source), [])(["", argument]))
            == real
        )


def by_key(described):
    if isinstance(described, str):
        return described if described.startswith(("string", "boolean")) else float(described)
    return {key: by_key(item) for key, item in described}


@given(documents | st.lists(st.none() | numbers), st.booleans())
def test_cmsgpack_unpacks_as_redis_does(server, document, single):
    small = "e+" not in repr(document)
    packed = msgpack.packb(document, use_single_float=single and small)
    on_each_lua(server, DESCRIBE + "return describe(cmsgpack.unpack(ARGV[1]))", packed, by_key)


@given(documents)
def test_cjson_decodes_as_redis_does(server, document):
    source = DESCRIBE + "return describe(cjson.decode(ARGV[1]))"
    on_each_lua(server, source, json.dumps(document), by_key)


@given(documents)
def test_cjson_encodes_as_redis_does(server, document):
    def canonical(encoded):  # only the order of keys may differ
        return json.loads(encoded), sorted(encoded)

    source = "return cjson.encode(cmsgpack.unpack(ARGV[1]))"
    on_each_lua(server, source, msgpack.packb(document), canonical)


@given(st.recursive(st.booleans() | numbers | text, lambda inner: st.lists(inner, max_size=20)))
def test_cmsgpack_packs_as_redis_does(server, document):
    source = "return {cmsgpack.pack(cmsgpack.unpack(ARGV[1])):byte(1, 5000)}"
    on_each_lua(server, source, msgpack.packb(document), list)

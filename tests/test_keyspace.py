"""The in-process Redis, and the prelude, against a real Redis."""

import json
import time
import uuid
from itertools import pairwise

import msgpack
import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from flowsim.client.scripts import commands_in, installed_scripts, node_scripts
from flowsim.store import lua, open_engine
from flowsim.store.base import RedisError, Script
from flowsim.store.memory import COMMANDS, MemoryEngine

DIALECTS = sorted({lua.REFERENCE, lua.FASTEST})

word = st.sampled_from(["a", "b", "ab", "B", "", "é", "10", "9", "-1", "1.5"])
value = word | st.sampled_from([0, 7, 0.1, 2**53, 1_262_304_000_000 * 4096 + 1, 1e20])
index = st.integers(-4, 4) | st.sampled_from(["1", "-1"])
score = st.sampled_from(
    [0, 1, 1, "1", -2.5, 0.1, 1_262_304_000_000 * 4096 + 1, 1e17, 1.2623e12 + 2**-12]
)
bound = score | st.sampled_from(["-inf", "+inf"])
with_scores = st.sampled_from([(), ("WITHSCORES",)])
limit = st.just(()) | st.tuples(st.just("LIMIT"), st.integers(0, 2), st.integers(-1, 3))
words = st.lists(word, min_size=1, max_size=3).map(tuple)
fields = st.lists(st.tuples(word, value), min_size=1, max_size=3).map(lambda p: sum(p, ()))
an_hour = st.just(3_600_000)
set_options = st.sampled_from(
    [(), ("NX",), ("KEEPTTL",), ("PX", 3_600_000), ("PX", 3_600_000, "NX"), ("PX", 0)]
)


def key(usual):
    """Mostly a key of the command's own type, and sometimes one of another."""
    return st.sampled_from([f"{usual}1"] * 12 + [f"{usual}2"] * 3 + ["list1", "hash1", "text1"])


any_key = st.sampled_from(["text1", "text2", "hash1", "set1", "list1", "zset1", "stream1"])
TEXT, HASH, SET, LIST, ZSET = map(key, ["text", "hash", "set", "list", "zset"])
ARGUMENTS = {
    "any": {"EXISTS": [any_key], "DEL": [any_key, any_key]},
    "text": {
        **{name: [TEXT] for name in ("GET", "INCR")},
        **{name: [st.just("text2")] for name in ("PTTL", "PERSIST")},
        "SET": [st.sampled_from(["text1", "text2"]), value, set_options],
        "PEXPIRE": [st.just("text2"), an_hour | st.just(0)],
        "RENAME": [TEXT, TEXT],
    },
    "hash": {
        **{name: [HASH] for name in ("HGETALL", "HLEN")},
        **{name: [HASH, word] for name in ("HGET", "HEXISTS")},
        **{name: [HASH, words] for name in ("HMGET", "HDEL")},
        **{name: [HASH, fields] for name in ("HSET", "HMSET")},
        "HINCRBY": [HASH, word, index],
    },
    "set": {
        **{name: [SET] for name in ("SCARD", "SMEMBERS")},
        **{name: [SET, word] for name in ("SREM", "SISMEMBER")},
        "SADD": [SET, words],
    },
    "list": {
        **{name: [LIST] for name in ("LLEN", "LPOP", "RPOP")},
        **{name: [LIST, words] for name in ("LPUSH", "RPUSH")},
        **{name: [LIST, index, index] for name in ("LRANGE", "LTRIM")},
        **{name: [LIST, index, word] for name in ("LREM", "LSET")},
        "LINDEX": [LIST, index],
        "LPOS": [LIST, word],
        "RPOPLPUSH": [LIST, LIST],
    },
    "zset": {
        **{name: [ZSET] for name in ("ZCARD", "ZPOPMIN")},
        **{name: [ZSET, index, index, with_scores] for name in ("ZRANGE", "ZREVRANGE")},
        **{name: [ZSET, bound, bound] for name in ("ZCOUNT", "ZREMRANGEBYSCORE")},
        "ZRANGEBYSCORE": [ZSET, bound, bound, with_scores, limit],
        "ZREVRANGEBYSCORE": [ZSET, bound, bound, with_scores, limit],
        "ZREMRANGEBYRANK": [ZSET, index, index],
        "ZADD": [ZSET, score | st.just("x"), word],
        "ZREM": [ZSET, words],
        "ZSCORE": [ZSET, word],
    },
    "stream": {
        "XADD": [key("stream"), st.just(("MAXLEN", "~", 10_000, "*", "event", "x"))],
        "XTRIM": [key("stream"), st.just(("MAXLEN", "~", 10_000))],
    },
}
FILLERS = [
    ["RPUSH", "list1", "a", "b", "a", "", "ab"],
    ["HSET", "hash1", "a", "1", "b", "x"],
    ["SADD", "set1", "a", "B"],
    *(["ZADD", "zset1", at, member] for at, member in [(1, "b"), (1, "a"), (1, "é"), (0, "9")]),
]


def flattened(parts):
    return [item for part in parts for item in (part if isinstance(part, tuple) else [part])]


def sequences(family):
    choices = {**ARGUMENTS["any"], **ARGUMENTS[family]}
    commands = [st.tuples(st.just(name), *parts).map(flattened) for name, parts in choices.items()]
    return st.lists(st.one_of(commands), min_size=10, max_size=40)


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
    # Each comes again after the next, when an answer that was kept may or may not still hold.
    commands = FILLERS + [command for pair in pairwise(drawn) for command in pair * 2]
    keys = sorted({command[1] for command in commands})
    packed = msgpack.packb(commands)
    replies = server.eval(PLAY, 0, packed, f"{uuid.uuid4()}:")
    expected = [(c, in_our_order(c, reply)) for c, reply in zip(commands, replies, strict=True)]
    for engine in [*map(MemoryEngine, DIALECTS), open_engine(redis_url)]:
        got = engine.prepare(Script("play", PLAY), keys)(["", packed, ""])
        engine.close()
        assert list(zip(commands, got, strict=True)) == expected


def test_the_property_test_covers_every_command():
    assert {name for family in ARGUMENTS.values() for name in family} == set(COMMANDS)


def test_the_keyspace_has_every_command_that_the_scripts_use(npm_bullmq):
    for scripts in (installed_scripts(), node_scripts(npm_bullmq)):
        used = set().union(*(commands_in(script.source) for script, _ in scripts.by_name.values()))
        assert {"HSET", "RPOPLPUSH", "LPOS"} <= used <= set(COMMANDS)


def test_a_kept_answer_ends_with_a_write_from_outside_or_an_expiry():
    store = MemoryEngine()
    ask = store.prepare(Script("ask", 'return redis.call("HGET", KEYS[1], "f")'), ["meta"])
    assert ask([""]) is None
    store.commands([("HSET", "meta", "f", "1"), ("PEXPIRE", "meta", 5)])
    assert ask([""]) == "1"
    store.set_time(5)
    assert ask([""]) is None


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
    store.watch(["list"])
    script = Script("half", 'redis.call("LPUSH", KEYS[1], "x"); redis.call("HGET", KEYS[1], "f")')
    with pytest.raises(RedisError, match="WRONGTYPE"):
        store.prepare(script, ["list"])([""])
    assert store.command("LLEN", "list") == 1
    assert store.writes.changes == [("list", "x")]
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

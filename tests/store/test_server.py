"""Commands, transactions and scripts on one connection, against a real Redis."""

from contextlib import closing
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis_commands import ARGUMENTS, FILLERS, sequences
from two_servers import RealClient, SimulatedClient, Typed, is_error, new_server, words

from flowsim.record.format import EPOCH
from flowsim.store.private_server import private_server
from flowsim.store.session import Session

# Forms that are left to fakeredis, forms that are wrong, and whatever the random ones lack.
RARER = words(
    "APPEND text1 x;STRLEN text1;SET text1 v EX 3600;SET text2 v GET;SETEX text2 3600 w;DECR text1;"
    "GETDEL text1;MSET text1 1 text2 2;MGET text1 hash1;TYPE list1;TYPE text2;INCRBY text1 5;"
    "HSETNX hash1 a 2;HINCRBYFLOAT hash1 a 0.5;HSET hash1 a;GET;GET a b;NOPE x;EXISTS text1 list1;"
    "LPOP list1 2;LINSERT list1 BEFORE b z;LMOVE list1 list2 LEFT RIGHT;SREM set1 a B;"
    "SUNIONSTORE set2 set1 set2;ZADD zset1 NX 5 a;ZADD zset1 1 x 2 y;ZINCRBY zset1 2 a;"
    "ZCOUNT zset1 (0 (2;ZRANGE zset1 0 5 BYSCORE;ZRANK zset1 b;UNLINK hash1 set1;COPY hash1 hash2;"
    "RENAME list1 list2;RENAME zset1 zset1;DBSIZE;XADD stream2 5-1 a b;XLEN stream2;XLEN text1;"
    "XRANGE stream2 - +;XREAD COUNT 1 STREAMS stream2 0;XDEL stream2 5-1;PEXPIREAT text1 1;"
    "HSCAN hash1 0;SSCAN set1 0 MATCH a COUNT 100;SCAN 0 MATCH set1 COUNT 1000;KEYS l?st[1];"
    "SELECT 1;SELECT 0;SELECT 99;PING;PING hi;ECHO é;FLUSHDB;FLUSHALL"
)
TRANSACTIONS = words("MULTI;MULTI;MULTI;EXEC;EXEC;EXEC;DISCARD")
SCRIPTS = [
    "return {1, 2.9, 'a', {false, true}, nil, 5}",
    "return {ok = 'fine'}",
    "return redis.error_reply('MINE went wrong')",
    "return redis.call('TYPE', 'list1').ok",
    "return redis.call('SET', 7, 0.1)",
    "return {redis.call('GET', 7), redis.call('HMGET', 'hash1', 'no', 'a', 'no')}",
    "redis.call('SET', 'text1', '\\255\\0') return redis.call('GET', 'text1')",
    "return redis.call('LPUSH', 'hash1', 'x')",
    "return redis.pcall('INCR', 'list1').err",
    "return redis.call('SETEX', 'text2', 3600, 'v')",
    "return redis.call('SET', 'text1', {})",
    "return redis.call('HSCAN', 'hash1', 0)",
    "return redis.call('NOPE')",
    "return {redis.call('PING'), redis.call('ECHO', 'a'), redis.call('PUBLISH', 'a', 'b')}",
    "return redis.call('MULTI')",
    "#!lua flags=no-writes\nreturn redis.call('SET', 'text1', 2)",
    "return {bit.band(4097, 0xfff), bit.lshift(1, 31), bit.tohex(255), bit.bxor(5, '3')}",
    "for _ = 1, 3 do local t = cjson.decode('{\"a\":[1]}') t.a[1] = t.a[1] + 1 ARGV[1] = t.a[1] end"
    " return ARGV[1]",
    "return cjson.encode(cjson.decode('[null,{},\"\\\\u00e9/\",1e3]'))",
    "return cjson.decode('{')",
    'local t = cjson.decode(\'{"id":"é:1","a":true,"b":""}\') return {t.id, t.a, t.b}',
    'return cjson.decode(\'{"id":"a\\\\"b"}\').id',
    'return cjson.decode(\'{"id":"a"}x\')',
    'return cjson.decode(\'{"id":"a",\')',
    "return cjson.decode('{\"id\":true,}')",
    "redis.call('SET', 1, 1) return {redis.call('GET', '1'), 1, redis.call('SET', 2^53, 2^60).ok}",
    "return redis.call('DEL', 'text1', nil)",
    "return redis.call(nil)",
    "leak = 1",
    "return missing",
    "return 1 +",
    "return redis.sha1hex('')",
    "return {}",
    "return {'é', {redis.call('SET', 'é', 'ü').ok, redis.call('GET', 'é')}, -3, {{{1}}}}",
    "for n = 1, 3000 do redis.call('RPUSH', 'l', n) end return redis.call('LRANGE', 'l', 0, -1)",
    "local all = {} for n = 1, 300 do all[n] = n end return redis.call('SADD', 's', unpack(all))",
    "local function f()\n  return 1\nend\nlocal old = f()\nf = function() return 2 end\nreturn old",
    "local a = ARGV[1]\nlocal function f()\n  return a\nend\nif f then a = 2 end return f()",
    "local a\nlocal function f(a)\n  return a\nend\nlocal b = a\na = 1 return {f(2), a, b or 3}",
    "local f\nlocal function f()\n  return 1\nend\nreturn type(f)",
    "local a = type(ARGV[1])\nlocal function type()\n  return 1\nend\nreturn a",
    "local redis\nlocal rcall = redis.call\nlocal a\nreturn 1",
    "local function f() end redis.call('INCR', 'n') if f then\nend\nreturn redis.call('GET', 'n')",
]
RARER += [["EVAL", source, "0"] for source in SCRIPTS] + words("EVALSHA abc 0;EVAL x 2 k")
RARER += [
    ["EVAL_RO", f"return redis.call('{name}', 'text1')", "0"] for name in ("GET", "INCR", "DECR")
]
RARER += [
    ["EVAL", "return {#KEYS, #ARGV, KEYS[#KEYS], ARGV[1], ARGV[0]}", str(keys), *map(str, range(n))]
    for keys, n in [(1, 2), (150, 151), (1, 9000)]
]
# Their replies depend on the real clock.
TIMED = {"PTTL", "XADD"}


def comparable(reply):
    """A reply in which each error has only its code."""
    if is_error(reply):
        return Typed("-", reply.value.split()[0])
    return list(map(comparable, reply)) if isinstance(reply, list) else reply


@pytest.fixture(scope="module")
def real(redis_program):
    with private_server() as url:

        def ask(commands):
            with closing(RealClient(url)) as client:
                return comparable(client.ask(["FLUSHALL"], *commands)[1:])

        yield ask


def simulated(commands, is_recursive):
    return comparable(SimulatedClient(new_server(is_recursive)).ask(*commands))


def assert_same(real, protocol, commands):
    unordered = "SMEMBERS" if protocol == 2 else ""
    commands = [
        ["HELLO", protocol],
        *(c for c in commands if c[0] not in {*TIMED, unordered} or "5-1" in c),
    ]
    expected = list(zip(commands, real(commands), strict=True))[1:]
    for is_recursive in {True, all("EVAL" not in command[0] for command in commands)}:
        ours = simulated(commands, is_recursive)
        assert list(zip(commands, ours, strict=True))[1:] == expected


@pytest.mark.parametrize("protocol", [2, 3])
def test_rarer_commands_and_scripts(real, protocol):
    for command in RARER:
        assert_same(real, protocol, [*FILLERS, ["SET", "text1", "1"], command, command, ["DBSIZE"]])


@pytest.mark.parametrize("family", [name for name in ARGUMENTS if name != "any"])
@settings(max_examples=30)
@given(data=st.data(), protocol=st.sampled_from([2, 3]))
def test_random_commands_transactions_and_scripts(real, family, data, protocol):
    commands = data.draw(sequences(family, RARER, RARER, RARER, TRANSACTIONS, TRANSACTIONS))
    assert_same(real, protocol, [*FILLERS, *commands, ["EXEC"]])


def test_blocking_reads_in_a_transaction_do_not_block(real):
    reads = "BZPOPMIN zset1 1;BZPOPMIN no 1;BRPOPLPUSH list1 l 1;BLPOP no list1 1;BRPOP no 1"
    for protocol in (2, 3):
        assert_same(real, protocol, [*FILLERS, *words(f"MULTI;{reads};EXEC;BZPOPMIN k -1")])


class Client:
    def __init__(self, server):
        self.replies = []
        self.session = Session(server, self.replies.append)

    def __call__(self, lines):
        self.session.send(*words(lines))
        return self.replies


@pytest.fixture
def client():
    return partial(Client, new_server(now=EPOCH))


def test_blocked_clients_are_served_in_order_after_the_transaction(client):
    first, second, writer = client(), client(), client()
    assert first("BZPOPMIN m 5;TIME") == second("BZPOPMIN m 5") == []
    assert writer("MULTI;ZADD m 1 a;ZCARD m;EXEC")[-1] == [1, 1]
    assert first.replies == [["m", "a", "1"], [str(EPOCH // 1000), "0"]]
    assert (second.replies, second.session.blocked.timeout) == ([], 5000)
    second.session.time_out()
    assert second.replies == [None]


def test_every_reader_of_a_stream_gets_only_the_new_entry(client):
    readers, writer = [client(), client()], client()
    writer("XADD s * old 1")
    for reader in readers:
        reader("XREAD BLOCK 0 STREAMS s $")
    writer("XADD s * new 2")
    assert [reader.replies for reader in readers] == [[[["s", [[f"{EPOCH}-1", ["new", "2"]]]]]]] * 2


def test_a_scan_returns_all_that_stays(client):
    scanner, cursor, seen = client(), "0", set()
    scanner("SADD s " + " ".join(map(str, range(100))))
    for removed in range(100):
        cursor, page = scanner(f"SREM s {removed};SSCAN s {cursor}")[-1]
        seen.update(page)
        if cursor == "0":
            break
    assert seen >= set(scanner("SMEMBERS s")[-1])


@pytest.mark.parametrize("is_recursive", [False, True])
@pytest.mark.parametrize(
    "edit", ["string.mine = 1", "cjson.encode = nil", "redis = nil", "tostring = 1", "mine = 1"]
)
def test_a_script_cannot_change_what_all_stores_share(real, edit, is_recursive):
    commands = [["EVAL", edit, "0"], ["EVAL", "return tostring(cjson.encode(string.mine))", "0"]]
    assert list(simulated(commands, is_recursive)) == list(real(commands))

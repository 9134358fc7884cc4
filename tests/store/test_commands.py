"""Every command that a real Redis lists is simulated rightly, or is refused by name.

Set FLOWSIM_COMMAND_CASES to try more cases of each command than the default.
"""

import os
import random
import re
from contextlib import closing
from random import Random

import pytest
from command_grammar import FILLERS, SPECIAL_FILLERS, Grammar, as_dict, listed_commands
from two_servers import RealClient, SimulatedClient, Typed, is_error, new_server, redis_7, words

from flowsim.store.blocking_reads import MAY_BLOCK
from flowsim.store.catalog import CATALOG

CASES = int(os.environ.get("FLOWSIM_COMMAND_CASES", "6"))
ON_KEYS = [name for name, spec in CATALOG.items() if not spec.is_of_the_server]
KEYS = {command[1] for command in FILLERS}
IN_ANY_ORDER = {"KEYS", "SDIFF", "SINTER", "SMEMBERS", "SUNION"}
AT_RANDOM = {"HRANDFIELD", "RANDOMKEY", "SPOP", "SRANDMEMBER", "ZRANDMEMBER"}
# Redis ignores these commands' wrong options when the key is missing, and flowsim gives the error.
CHECK_THE_KEY_FIRST = {"GETEX", "HSCAN", "SSCAN", "ZSCAN"}
READ_BY_TYPE = {
    "string": "GET {}",
    "list": "LRANGE {} 0 -1",
    "hash": "HGETALL {}",
    "set": "SORT {} ALPHA",
    "zset": "ZRANGE {} 0 -1 WITHSCORES",
    "stream": "XRANGE {0} - +;XINFO GROUPS {0};XPENDING {0} g - + 10;XINFO STREAM {0}",
}


@pytest.fixture(scope="module")
def url(redis_program):
    with redis_7() as url:
        yield url


@pytest.fixture(scope="module")
def listed(url):
    with closing(RealClient(url)) as client:
        return listed_commands(client)


def test_the_catalog_agrees_with_the_server(url):
    with closing(RealClient(url)) as client:
        facts = client(f"COMMAND INFO {' '.join(CATALOG)}")
    real = {name.upper(): (arity, Typed("+", "write") in flags) for name, arity, flags, *_ in facts}
    assert {name: (spec.arity, bool(spec.event_class)) for name, spec in CATALOG.items()} == real


def test_every_other_command_is_refused_by_name(listed):
    client = SimulatedClient(new_server())
    for name in listed.keys() - CATALOG.keys():
        command = [*name.split("|"), "a"]
        direct, _, queued, executed = client.ask(command, ["MULTI"], command, ["EXEC"])
        (in_script,) = client.ask(["EVAL", "return redis.call(unpack(ARGV))", 0, *command])
        assert executed.value.startswith("EXECABORT")
        for reply in (direct, queued, in_script):
            assert re.match(f"ERR .*{command[0]}.*flowsim does not simulate", reply.value)


def test_floats_are_added_as_redis_adds_them(url):
    chance = Random(1)
    steps = [f"{chance.uniform(-1, 1) * 10 ** chance.randint(-3, 6):.2f}" for _ in range(300)]
    commands = [["INCRBYFLOAT", f"total{at // 20}", step] for at, step in enumerate(steps)]
    with closing(RealClient(url)) as real:
        if (
            real("FLUSHALL;SET x 1;INCRBYFLOAT x 1e-25;INCRBYFLOAT x 1000.1")
            != "1001.09999999999999998"
        ):
            pytest.skip("needs a Redis whose long double has 80 bits")
        assert SimulatedClient(new_server()).ask(*commands) == real.ask(*commands)


def test_places_are_where_redis_puts_them(url):
    chance, commands = Random(1), []
    for name in range(100):
        commands += [
            ["GEOADD", "map", chance.uniform(-180, 180), chance.uniform(-85, 85), name],
            ["GEOPOS", "map", name],
            ["GEODIST", "map", name, 0, chance.choice(["m", "km", "mi", "ft"])],
        ]
    with closing(RealClient(url)) as real:
        assert SimulatedClient(new_server()).ask(*commands) == real.ask(*commands)


def test_a_group_counts_the_entries_that_were_trimmed_before_it_was_made(url):
    commands = [["XADD", "log", "MAXLEN", "~", 50, "*", "n", 1] for _ in range(260)]
    commands += words("XGROUP CREATE log g 0;XREADGROUP GROUP g c COUNT 5 STREAMS log >")
    commands += words("XINFO GROUPS log;XLEN log")
    with closing(RealClient(url)) as real:
        expected = without_times(real.ask(*commands))
    assert without_times(SimulatedClient(new_server()).ask(*commands)) == expected


@pytest.mark.parametrize(
    "draw", ["SPOP s", "SRANDMEMBER s", "HRANDFIELD h", "ZRANDMEMBER z", "RANDOMKEY"]
)
def test_draws_follow_the_seed_and_leave_the_global_generator_alone(draw):
    def draws(seed):
        client = SimulatedClient(server := new_server())
        server.keyspace.seed = seed
        for n in range(30):
            client(f"SADD s {n};HSET h {n} x;ZADD z {n} {n};SET {n} x")
        return [client(draw) for _ in range(6)]

    before = random.getstate()
    first = draws(1)
    assert first == draws(1) != draws(2)
    assert len(set(first)) > 1
    assert random.getstate() == before


def without_times(reply):
    """Hides what depends on the real clock, and the size of Redis's own index of a stream."""
    if isinstance(reply, Typed) and isinstance(reply.value, list):
        return Typed(reply.mark, without_times(reply.value))
    if isinstance(reply, list):
        hidden = ("idle", "radix-tree-keys", "radix-tree-nodes")
        before = [None, *reply]
        return [None if before[n] in hidden else without_times(x) for n, x in enumerate(reply)]
    if isinstance(reply, int) and reply > 10**12:
        return "a time"
    return re.sub(r"^\d{13}-\d+$", "a new id", reply) if isinstance(reply, str) else reply


def comparable(command, reply):
    """A reply without what Redis does not promise. Of an error, only that it is one."""
    name = command[0]
    if name in CHECK_THE_KEY_FIRST and "".join(command[1:2]) not in KEYS:
        return None if is_error(reply) or reply == ["0", []] else reply
    if is_error(reply):
        return "an error"
    if name in AT_RANDOM:
        return shape(reply)
    if name in IN_ANY_ORDER and isinstance(reply, list):
        return sorted(reply)
    if name == "HGETALL" and isinstance(reply, list):
        return as_dict(reply)
    if name in ("SCAN", "SSCAN"):  # COUNT is only a hint
        return shape(reply[0]) if "COUNT" in command or name == "SCAN" else sorted(reply[1])
    if name in ("TTL", "PTTL", "EXPIRETIME", "PEXPIRETIME") and reply > 0:
        return len(str(reply))
    if name == "XPENDING" and all(isinstance(entry, list) for entry in reply):
        return [[entry_id, consumer, deliveries] for entry_id, consumer, _, deliveries in reply]
    return shape(reply) if name == "TIME" else without_times(reply)


def shape(reply):
    if isinstance(reply, Typed):
        return reply.mark, shape(reply.value)
    return list(map(shape, reply)) if isinstance(reply, list) else type(reply)


def contents(client, keys):
    state = {}
    for key in keys:
        kind, left = client.ask(["TYPE", key], ["PTTL", key])
        if kind.value != "none":
            reads = [
                [word.format(key) for word in read] for read in words(READ_BY_TYPE[kind.value])
            ]
            values = list(map(comparable, reads, client.ask(*reads)))
            if str(values[0]).startswith("HYLL"):  # its header caches the count
                values = [values[0][16:]]
            state[key] = values, len(str(left))
    return state


def outcome(client, listener, fillers, protocol, way, commands):
    """The replies to some commands, the events that they fire, and what they leave in the keys."""
    client.ask(["FLUSHALL"], *fillers, ["HELLO", protocol])
    if listener:
        client("CONFIG SET notify-keyspace-events EA")
    replies = []
    for command in commands:
        if way == "script":
            (reply,) = client.ask(["EVAL", "return redis.call(unpack(ARGV))", 0, *command])
        elif way == "transaction" or command[0] in MAY_BLOCK:
            *_, queued, reply = client.ask(["MULTI"], command, ["EXEC"])
            reply = queued if is_error(queued) else reply[0]
        else:
            (reply,) = client.ask(command)
        if is_error(reply) and "flowsim does not simulate" in reply.value:
            assert "these arguments" not in reply.value, f"fakeredis crashed on {command}"
            replies = None
            break
        replies.append(comparable(command, reply))
    client.ask(["HELLO", 2], ["CONFIG", "SET", "notify-keyspace-events", ""], ["PUBLISH", "end", 1])
    events = []
    while listener and (message := listener.read())[2] != "end":
        events.append(message[2:])
    if commands[0][0] == "SPOP":  # which leaves other members
        return replies, events, client.ask(["SCARD", "set1"], ["SCARD", "set2"])
    named = sorted({word for command in commands for word in command[1:]})
    return replies, events, contents(client, named), client("DBSIZE")


def cases(name, listed):
    """Each is a command, sent once or twice, and how it is sent."""
    chance = Random(name)
    grammar = Grammar(name, listed[name], chance)
    for number in range(CASES):
        commands = [grammar.draw() for _ in range(chance.choice([1, 2]))]
        way = chance.choice(["plain", "plain", "transaction", "script"])
        yield 2 + number % 2, way, commands, chance.random() < 0.7


@pytest.mark.parametrize("name", ON_KEYS)
def test_replies_events_and_keys_are_those_of_redis(url, listed, name):
    fillers = FILLERS + SPECIAL_FILLERS.get(listed[name]["group"], [])
    server = new_server(is_recursive=False)
    with closing(RealClient(url)) as real, closing(RealClient(url)) as real_listener:
        ours, our_listener = SimulatedClient(server), SimulatedClient(server)
        for listener in (real_listener, our_listener):
            listener("PSUBSCRIBE *")
        compared = 0
        for *case, is_heard in cases(name, listed):
            simulated = outcome(ours, is_heard and our_listener, fillers, *case)
            if not is_heard:
                our_listener.read()
            if simulated[0] is not None:
                expected = outcome(real, is_heard and real_listener, fillers, *case)
                if not is_heard:
                    real_listener.read()
                assert simulated == expected, case
                compared += 1
    assert compared

"""A server that is full, that has become a replica, or that loses its latest writes."""

from contextlib import closing
from random import Random
from urllib.parse import urlsplit

import pytest
from two_servers import RealClient, SimulatedClient, is_error, new_server, redis_7, words

from flowsim.store.catalog import CATALOG, OOM, is_denied
from flowsim.store.maxmemory import EMPTY_SERVER

_SET = "redis.call('set','a',2)"
COMMANDS = [
    *words("GET a;SET a 2;LPOP l;RPOPLPUSH none l;PEXPIRE a 99999;PUBLISH c 1;BLPOP l 1"),
    *words("MULTI;GET a;EXEC;MULTI;DEL b;EXEC;MULTI;SET a 2;EXEC;MULTI;EXEC;MULTI;DISCARD"),
    *(
        ["EVAL", script, 0]
        for script in (
            "return redis.call('get','a')",
            f"return {_SET}",
            f"redis.call('del','none') return {_SET}",
            "return redis.pcall('set','a',3).err ~= nil",
            "#!lua\nreturn 1",
            "#!lua flags=no-writes\nreturn 1",
            f"#!lua flags=allow-oom\nreturn {_SET}",
        )
    ),
    ["GET", "a"],
]


@pytest.fixture(scope="module")
def url(redis_program):
    with redis_7() as url:
        yield url


def limited_server():
    server = new_server()
    memory = server.engine.memory
    server.settings.limit_memory = server.engine.limit_memory
    server.make_room = lambda: memory.used() > memory.limit
    return server


def texts(replies):
    """Redis ends a script's error with its digest and a line number."""
    return [reply.value.split(" script: ")[0] if is_error(reply) else reply for reply in replies]


def test_the_writes_that_need_memory_are_those_of_redis(url):
    with closing(RealClient(url)) as real:
        flags = {name: str(real(f"COMMAND INFO {name}")[0][2]) for name in CATALOG}
    ours = {name for name, spec in CATALOG.items() if is_denied(spec, OOM)}
    assert ours == {name for name in CATALOG if "denyoom" in flags[name]}


def test_a_full_server_answers_as_redis_does(url):
    commands = words("FLUSHALL;SET a 1;RPUSH l 1 2;CONFIG SET maxmemory 1") + COMMANDS
    commands += words("CONFIG SET maxmemory 0;MULTI;SET a 5")
    settings = "maxmemory 3GB;maxmemory 2m;maxmemory 1.5mb;maxmemory -1;maxmemory-policy lru"
    with closing(RealClient(url)) as real, closing(RealClient(url)) as real_admin:
        server = limited_server()
        found = []
        for client, admin in ((real, real_admin), map(SimulatedClient, [server] * 2)):
            replies = client.ask(*commands)
            replies += [admin("CONFIG SET maxmemory 1"), client("EXEC")]
            for name, value in words(settings):
                replies += admin.ask(["CONFIG", "SET", name, value], ["CONFIG", "GET", name])
            admin("CONFIG SET maxmemory 0")
            found.append(texts(replies))
    assert found[1] == found[0]


def test_a_former_primary_answers_as_redis_does(url):
    server = new_server()
    with closing(RealClient(url)) as real, closing(RealClient(url)) as real_blocked:
        ours, our_blocked = SimulatedClient(server), SimulatedClient(server)
        for client, blocked in ((real, real_blocked), (ours, our_blocked)):
            client("FLUSHALL;SET a 1;RPUSH l 1 2")
            blocked.send(["BLPOP", "none", 0])
            while "blocked_clients:1" not in client("INFO clients"):
                pass
        real(f"REPLICAOF 127.0.0.1 {urlsplit(url).port}")  # itself, so that it keeps its keys
        server.demote()
        expected = texts([*real.ask(*COMMANDS), real_blocked.read(), real_blocked.read()])
        real("REPLICAOF NO ONE")
    assert texts([*ours.ask(*COMMANDS), our_blocked.read(), our_blocked.read()]) == expected


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "volatile-ttl"])
def test_a_policy_prefers_the_keys_that_its_name_says(policy):
    server = limited_server()
    engine, client = server.engine, SimulatedClient(server)
    client(f"CONFIG SET maxmemory 1gb maxmemory-policy {policy}")
    for n in range(200):
        client(f"SET cold{n} x PX 100000;SET hot{n} x PX 900000")
    engine.set_time(engine.keyspace.now + 5000)
    client.ask(*(["GET", f"hot{n}"] for n in range(200)))
    for _ in range(100):
        engine.evict(*engine.memory.next_to_evict())
    assert len(client("KEYS hot*")) >= 195


def test_used_memory_follows_writes_and_is_what_a_fresh_count_gives():
    client = SimulatedClient(limited_server())

    def used():
        return int(client("INFO memory").split("used_memory:")[1].split()[0]) - EMPTY_SERVER

    client("CONFIG SET maxmemory 1gb")
    client(f"MSET a {'x' * 9000} b 1;APPEND b {'x' * 9000};SELECT 1;SETEX c 99 {'x' * 9000}")
    followed = used()
    assert 27_000 < followed < 28_000
    client("CONFIG SET maxmemory 0")
    assert used() == followed
    client("CONFIG SET maxmemory 1gb;FLUSHALL")
    assert used() == 0


WRITES = words(
    "SET s {n} PX 700;INCR n;DEL n;RPUSH l {n};LPOP l;HSET h {n} 1;SADD t {n};SPOP t;ZADD z {n} {n}"
    ";ZPOPMIN z;XADD x * f {n};RENAME l m;SELECT 1;SELECT 0;APPEND u {n};SRANDMEMBER t"
)
WRITES += [["EVAL", "return redis.call('rpush', 'r', math.random(999))", "0"]]
READS = "GET s;PTTL s;GET n;LRANGE l 0 -1;LRANGE m 0 -1;LRANGE r 0 -1;HLEN h;SORT_RO t;GET u"
READS += ";ZRANGE z 0 -1;XRANGE x - +;PFCOUNT p"


@pytest.mark.parametrize("seed", range(4))
def test_losing_writes_leaves_what_never_making_them_would(seed):
    chance = Random(seed)
    choices = WRITES + words("PFADD p {n}") * (seed % 2)  # a value that fakeredis holds
    lossy, spared = (new_server(now=1) for _ in range(2))
    for start in (1000, 2000, 3000):
        clients = [SimulatedClient(lossy), SimulatedClient(spared)]
        for time in range(start, start + 900, 15):
            command = [word.format(n=chance.randrange(9)) for word in chance.choice(choices)]
            is_lost = time > start + 600
            if is_lost and command[0] in ("SPOP", "SRANDMEMBER"):
                continue  # later draws would differ
            for server, client in list(zip((lossy, spared), clients, strict=True))[: 2 - is_lost]:
                server.engine.set_time(time)
                client.ask(command)
        for server in (lossy, spared):
            server.engine.set_time(start + 900)
        lossy.engine.lose_writes_after(start + 600)
        lossy.engine.journal.start_afresh()
        ours, expected = (c.ask(*words(f"SELECT 0;{READS};SELECT 1;{READS}")) for c in clients)
        assert ours == expected

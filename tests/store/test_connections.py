"""Several clients at once: blocking reads, WATCH, pub/sub, CLIENT and CONFIG."""

import os
import re
from contextlib import ExitStack, closing
from itertools import count
from random import Random
from urllib.parse import urlsplit

import pytest
from two_servers import RealClient, SimulatedClient, Typed, is_error, new_server, redis_7, words

from flowsim.store.catalog import CATALOG

DIALOGUES = int(os.environ.get("FLOWSIM_COMMAND_CASES", "25"))
OK = Typed("+", "OK")
# What the clients say, by topic. `|` parts the choices, and {id} is one of the clients' ids.
TOPICS = {
    "lists": (
        "BLPOP a b 0|BRPOP b 0|BLMOVE a b LEFT RIGHT 0|BRPOPLPUSH b a 0|BLMPOP 0 2 a b LEFT COUNT 2"
        "|RPUSH a 1|RPUSH a 1 2 3|LPUSH b 4;LPOP b|MULTI;RPUSH b 5;RPUSH a 6;EXEC|SET a 1|DEL a"
        "|RPUSH c 7;RENAME c a|SELECT 1|SELECT 0|CLIENT UNBLOCK {id}|CLIENT UNBLOCK {id} ERROR"
    ),
    "sorted sets": (
        "BZPOPMIN a b 0|BZPOPMAX b 0|BZMPOP 0 1 a MAX COUNT 2|ZADD a 1 x|ZADD b 1 x 2 y"
        "|ZINCRBY a 2 z|ZADD a 1 x;ZADD a 1 x|RPUSH a 1|DEL a|WAIT 1 0|WAIT 0 0"
        "|CLIENT UNBLOCK {id} TIMEOUT"
    ),
    "streams": (
        "XREAD BLOCK 0 STREAMS a b $ $|XREAD COUNT 1 BLOCK 0 STREAMS a $|XADD a {n} f v"
        "|XADD a {n} f v|XADD b {n} f v|XGROUP CREATE a g $ MKSTREAM|XGROUP CREATE a g $ MKSTREAM"
        "|DEL a|XREADGROUP GROUP g c{n} BLOCK 0 STREAMS a >"
        "|XREADGROUP GROUP g c BLOCK 0 COUNT 1 STREAMS a >|XGROUP DESTROY a g|XPENDING a g"
        "|MULTI;XADD a {n} f v;XADD b {n} f v;EXEC"
    ),
    "transactions": (
        "WATCH a|WATCH a b|UNWATCH|MULTI|EXEC|MULTI;INCR b;EXEC|MULTI;INCR b;EXEC|DISCARD|SET a 1"
        "|SET a 1 NX|DEL a|EXPIRE a 5000|FLUSHDB|SELECT 1|SELECT 0|GET|RESET;AUTH {password}"
    ),
    "channels": (
        "SUBSCRIBE a b|UNSUBSCRIBE a|PSUBSCRIBE a*|PUNSUBSCRIBE|SSUBSCRIBE a|SUNSUBSCRIBE"
        "|PUBLISH a x|SPUBLISH a y|PUBSUB CHANNELS a|PUBSUB NUMPAT|PUBSUB NUMSUB a b"
        "|PUBSUB SHARDCHANNELS|PING|PUBSUB SHARDNUMSUB a|PING x|PING x y|GET a"
        "|RESET;AUTH {password}|CLIENT KILL TYPE pubsub|CLIENT LIST TYPE pubsub"
    ),
    "clients": (
        "CLIENT SETNAME n{n}|CLIENT SETNAME é|CLIENT GETNAME|CLIENT INFO|CLIENT LIST ID {id}"
        "|BLPOP a 0|CLIENT KILL ID {id}|CLIENT KILL ID {id} SKIPME no|CLIENT KILL 1.2.3.4:5"
        "|CLIENT KILL ID 0|CLIENT KILL TYPE replica|CLIENT NO-EVICT on|CLIENT NO-EVICT x|CLIENT ID"
        "|QUIT|ROLE|HELLO 4|HELLO 3 SETNAME h|SCRIPT KILL|SCRIPT FLUSH x|SCRIPT FLUSH"
        "|SCRIPT EXISTS a|SCRIPT LOAD return|CONFIG GET maxmemory"
        "|CONFIG SET maxmemory-policy noeviction|INFO keyspace|INFO cluster"
        "|CONFIG SET notify-keyspace-events xKE$|CONFIG SET notify-keyspace-events AK"
        "|CONFIG SET notify-keyspace-events ?|CONFIG GET notify-keyspace-events"
    ),
    "pauses": (
        "CLIENT PAUSE 900000 WRITE|CLIENT PAUSE x|CLIENT UNPAUSE|RPUSH a {n}|LRANGE a 0 -1|LLEN a"
        "|PUBLISH a b|MULTI;LLEN a;EXEC|MULTI;LPOP a;EXEC|EVAL return 0|EVAL_RO return 0"
    ),
}
LISTED_FIELDS = ("name", "flags", "db", "sub", "psub", "ssub", "multi", "cmd", "user", "resp")


@pytest.fixture(scope="module")
def url(redis_program):
    with redis_7() as url:
        yield url


def comparable(reply, ids):
    """A reply with errors cut to their codes, and with clients' ids as their positions."""
    if is_error(reply):
        return reply.value.split()[0]
    if isinstance(reply, Typed) and reply.mark == "%" and "id" in reply.value:  # from HELLO
        return [part for part in reply.value if part not in ids and "." not in str(part)]
    if isinstance(reply, str) and reply.startswith("id="):
        return [pair for pair in re.findall(r"(\S+)=(\S*)", reply) if pair[0] in LISTED_FIELDS]
    if isinstance(reply, int) and reply in ids:
        return f"client {ids.index(reply)}"
    return [comparable(item, ids) for item in reply] if isinstance(reply, list) else reply


def have_a_dialogue(url, choices, chance):
    server, said = new_server(), []
    server.numbers = count(10**6)  # so that no other reply looks like an id
    with ExitStack() as stack:
        control, *real = (stack.enter_context(closing(RealClient(url))) for _ in range(4))
        ours = [SimulatedClient(server) for _ in real]
        control.ask(
            *words("CLIENT UNPAUSE;FLUSHALL"), ["CONFIG", "SET", "notify-keyspace-events", ""]
        )
        stack.callback(control, "CLIENT UNPAUSE")
        real_ids, our_ids = ([client("CLIENT ID") for client in side] for side in (real, ours))
        for pair in zip(real, ours, strict=True):
            protocol = chance.choice([2, 3])
            for client in pair:
                client(f"HELLO {protocol}")
        for step in range(1, 25):
            idle = [at for at, client in enumerate(ours) if "b" not in client.session.row().flags]
            if not (free := [at for at in idle if not ours[at].session.is_closed]):
                break
            at, other, line = chance.choice(free), chance.randrange(3), chance.choice(choices)
            said.append((at, ours[at].session.protocol, line, other))
            for client, ids in ((real[at], real_ids), (ours[at], our_ids)):
                client.send(
                    *words(line.format(id=ids[other], n=step, password=urlsplit(url).password))
                )
            for theirs, mine in zip(real, ours, strict=True):
                simulated, mine.unread = mine.unread, []
                replies = [theirs.read() for _ in simulated]
                is_an_id = line.startswith(("CLIENT ID", "HELLO"))
                expected = comparable(replies, real_ids if is_an_id else [])
                assert comparable(simulated, our_ids) == expected, str(said)
            # The real server has done the same only once the same clients are blocked or gone.
            wanted = {real_ids[our_ids.index(row.id)]: "b" in row.flags for row in server.rows()}
            assert any(blocked_clients(control, real_ids) == wanted for _ in range(5000)), str(said)


def blocked_clients(control, ids):
    rows = re.findall(r"^id=(\d+) .* flags=(\w+)", control("CLIENT LIST"), re.MULTILINE)
    return {int(number): "b" in flags for number, flags in rows if int(number) in ids}


@pytest.mark.parametrize("topic", TOPICS)
def test_random_dialogues_go_as_on_redis(url, topic):
    for number in range(DIALOGUES):
        have_a_dialogue(url, TOPICS[topic].split("|"), Random(f"{topic} {number}"))


def test_every_command_of_the_server_is_in_a_dialogue():
    spoken = "|".join(TOPICS.values()).replace(";", "|")
    heads = [line.split() for line in spoken.split("|")]
    said = {name for head in heads for name in (head[0], "|".join(head[:2]))}
    of_the_server = {name for name, spec in CATALOG.items() if spec.is_of_the_server}
    assert of_the_server - said == {"EVALSHA", "EVALSHA_RO"}  # as EVAL, once the script is found


@pytest.mark.parametrize(
    "line",
    [
        "CONFIG SET maxmemory 4mb",
        "CONFIG SET appendfsync always",
        "CONFIG SET appendonly yes",
        "CONFIG GET hz",
        "INFO cpu",
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(line):
    client = SimulatedClient(new_server())
    assert f"does not simulate {' '.join(line.split()[:3])}" in client(line).value


class Clocked:
    """A server whose alarm goes off as its time is moved."""

    def __init__(self):
        self.server, self.alarm = new_server(now=1000), None
        self.server.set_alarm = lambda time: setattr(self, "alarm", time)

    def run_until(self, time):
        while self.alarm is not None and self.alarm <= time:
            due, self.alarm = self.alarm, None
            self.server.engine.set_time(due)
            self.server.wake()
        self.server.engine.set_time(time)


def test_a_pause_holds_commands_until_its_time_is_up():
    clocked = Clocked()
    first, second = SimulatedClient(clocked.server), SimulatedClient(clocked.server)
    assert first("CLIENT PAUSE 500") == OK
    second.send(["TIME"])
    clocked.run_until(1499)
    assert second.unread == []
    clocked.run_until(9000)
    assert second.unread == [["1", "500000"]]


def test_an_expiry_is_announced_at_its_time_and_aborts_a_transaction():
    clocked = Clocked()
    listener, client = SimulatedClient(clocked.server), SimulatedClient(clocked.server)
    client("CONFIG SET notify-keyspace-events Ex;SET gone 1 PX 20;DEL gone;SET cart 1 PX 50")
    assert clocked.alarm is None  # since nobody listens
    listener("SUBSCRIBE __keyevent@0__:expired")
    client("WATCH cart")
    assert clocked.alarm == 1050
    clocked.run_until(1050)
    assert listener.unread == [["message", "__keyevent@0__:expired", "cart"]]
    assert (client("MULTI;GET cart;EXEC"), clocked.alarm) == (None, None)


def test_entries_are_idle_from_exactly_their_idle_time():
    clocked = Clocked()
    client = SimulatedClient(clocked.server)
    client("XADD s 1-1 f v;XGROUP CREATE s g 0;XREADGROUP GROUP g c STREAMS s >")
    clocked.run_until(1099)
    assert client("XPENDING s g IDLE 100 - + 9") == client("XCLAIM s g d 100 1-1 JUSTID") == []
    clocked.run_until(1100)
    assert client("XPENDING s g IDLE 100 - + 9") == [["1-1", "c", 100, 1]]
    assert client("XAUTOCLAIM s g d 100 0 JUSTID")[1] == ["1-1"]
    clocked.run_until(1200)
    assert client("XCLAIM s g c 100 1-1 JUSTID") == ["1-1"]


def test_entries_are_still_logged_once_their_stream_has_a_group():
    client = SimulatedClient(server := new_server())
    client("XADD events * event a;XGROUP CREATE events g 0;XADD events MAXLEN ~ 9 * event b")
    assert server.engine.log.entries == [("events", ("event", "a")), ("events", ("event", "b"))]

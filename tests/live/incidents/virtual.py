"""Puts traffic that ran in virtual time on a real Redis, so that no test of a fit needs a quiet
machine. The keys are still those that BullMQ's own scripts wrote."""

from base64 import b64encode
from contextlib import ExitStack, contextmanager
from unittest import mock

import redis
from incidents.servers import READER

from flowsim.live.live_server import LiveServer
from flowsim.store.private_server import private_server


def _writes(ask, key):
    """The commands that make a key again. It never expires, since the clock stands still."""
    match ask("TYPE", key):
        case "string":
            return [("SET", key, ask("GET", key))]
        case "list":
            return [("RPUSH", key, *ask("LRANGE", key, 0, -1))]
        case "set":
            return [("SADD", key, *ask("SMEMBERS", key))]
        case "hash":
            return [("HSET", key, *ask("HGETALL", key))]
        case "zset":
            return [("ZADD", key, *reversed(ask("ZRANGE", key, 0, -1, "WITHSCORES")))]
        case "stream":
            return [("XADD", key, at, *fields) for at, fields in ask("XRANGE", key, "-", "+")]


@contextmanager
def on_a_server(sim, until, workers=None):
    """Runs a simulation up to a time, and gives the URL of a server that stays as it was then.

    `workers` has the number of Node workers that are connected to each PREFIX:QUEUE.
    """
    with sim:
        sim.run_until(until)
        ask, now = sim.world.connection.engine.command, sim.result().record.start + sim.now
        commands = [command for key in ask("KEYS", "*") for command in _writes(ask, key)]
    with private_server(READER) as url, ExitStack() as stack:
        with redis.Redis.from_url(url) as client, client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            pipeline.execute()
        for queue, count in (workers or {}).items():
            prefix, _, name = queue.rpartition(":")
            for _ in range(count):
                connection = stack.enter_context(redis.Redis.from_url(url))
                connection.client_setname(f"{prefix}:{b64encode(name.encode()).decode()}")
        port, real_now = url[url.rindex(":") :], LiveServer.now

        def time_of(server):
            return now if server.label.endswith(port) else real_now(server)

        with mock.patch.object(LiveServer, "now", time_of):
            yield url

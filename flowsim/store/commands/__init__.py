"""The Redis commands that BullMQ sends, in the forms that it uses.

A function in capitals is the command of that name. Its arguments are raw strings, and its reply
has the shape that RESP2 gives it. Any other command or form falls back on fakeredis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from flowsim.store.commands import hashes, keys, lists, scans, sets, sorted_sets, streams


class CommandSpec(NamedTuple):
    function: Callable[..., Any]
    arity: int  # as Redis counts it: with the name, and negative for "at least"


_ARITIES = """
    BRPOPLPUSH:4 BZPOPMIN:-3 DBSIZE:1 DEL:-2 EXISTS:-2 FLUSHALL:-1 FLUSHDB:-1 GET:2 HDEL:-3
    HEXISTS:3 HGET:3 HGETALL:2 HINCRBY:4 HLEN:2 HMGET:-3 HMSET:-4 HSCAN:-3 HSET:-4 INCR:2
    INCRBY:3 KEYS:2 LINDEX:3 LLEN:2 LPOP:-2 LPOS:-3 LPUSH:-3 LRANGE:4 LREM:4 LSET:4 LTRIM:4
    PERSIST:2 PEXPIRE:-3 PEXPIREAT:-3 PTTL:2 RENAME:3 RPOP:-2 RPOPLPUSH:3 RPUSH:-3 SADD:-3
    SCAN:-2 SCARD:2 SET:-3 SISMEMBER:3 SMEMBERS:2 SREM:-3 SSCAN:-3 TIME:1 TYPE:2 UNLINK:-2
    XADD:-5 XLEN:2 XRANGE:-4 XREAD:-4 XTRIM:-4 ZADD:-4 ZCARD:2 ZCOUNT:4 ZPOPMIN:-2 ZRANGE:-4
    ZRANGEBYSCORE:-4 ZREM:-3 ZREMRANGEBYRANK:4 ZREMRANGEBYSCORE:4 ZREVRANGE:-4
    ZREVRANGEBYSCORE:-4 ZSCORE:3
"""
_FUNCTIONS = {
    name: function
    for module in (hashes, keys, lists, scans, sets, sorted_sets, streams)
    for name, function in vars(module).items()
}

COMMANDS = {
    name: CommandSpec(_FUNCTIONS[name], int(arity))
    for name, arity in (each.split(":") for each in _ARITIES.split())
}

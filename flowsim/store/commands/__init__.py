"""The Redis commands that BullMQ sends, in the forms that it uses.

A function in capitals is the command of that name. Its arguments are raw strings, and its reply
has the shape that RESP2 gives it. Any other command or form falls back on fakeredis.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from flowsim.store.commands import hashes, keys, lists, scans, sets, sorted_sets, streams

# A `value` is an integer, a string or nil. A `list` has only strings, `sparse` may have nils too,
# and `nested` may have anything.
ReplyKind = Literal["value", "status", "list", "sparse", "nested"]


class CommandSpec(NamedTuple):
    function: Callable[..., Any]
    arity: int  # as Redis counts it: with the name, and negative for "at least"
    reply: ReplyKind


_SIGNATURES: dict[ReplyKind, str] = {
    "value": (
        "BRPOPLPUSH:4"
        " DBSIZE:1 DEL:-2 EXISTS:-2 GET:2 HDEL:-3 HEXISTS:3 HGET:3 HINCRBY:4 HLEN:2 HSET:-4 INCR:2"
        " INCRBY:3 LINDEX:3 LLEN:2 LPOP:-2 LPOS:-3 LPUSH:-3 LREM:4 PERSIST:2 PEXPIRE:-3"
        " PEXPIREAT:-3 PTTL:2 RPOP:-2 RPOPLPUSH:3 RPUSH:-3 SADD:-3 SCARD:2 SISMEMBER:3 SREM:-3"
        " UNLINK:-2 XADD:-5 XLEN:2 XTRIM:-4 ZADD:-4 ZCARD:2 ZCOUNT:4 ZREM:-3 ZREMRANGEBYRANK:4"
        " ZREMRANGEBYSCORE:4 ZSCORE:3"
    ),
    "status": "FLUSHALL:-1 FLUSHDB:-1 HMSET:-4 LSET:4 LTRIM:4 RENAME:3 SET:-3 TYPE:2",
    "list": (
        "HGETALL:2 KEYS:2 LRANGE:4 SMEMBERS:2 TIME:1 ZPOPMIN:-2 ZRANGE:-4 ZRANGEBYSCORE:-4"
        " ZREVRANGE:-4 ZREVRANGEBYSCORE:-4"
    ),
    "sparse": "HMGET:-3",
    "nested": "BZPOPMIN:-3 HSCAN:-3 SCAN:-2 SSCAN:-3 XRANGE:-4 XREAD:-4",
}
_FUNCTIONS = {
    name: function
    for module in (hashes, keys, lists, scans, sets, sorted_sets, streams)
    for name, function in vars(module).items()
}

COMMANDS = {
    name: CommandSpec(_FUNCTIONS[name], int(arity), kind)
    for kind, signatures in _SIGNATURES.items()
    for name, arity in (signature.split(":") for signature in signatures.split())
}

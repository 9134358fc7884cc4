"""The commands of Redis 7.0 that flowsim simulates. Any other is refused by name.

Each entry is `NAME:ARITY`. Redis counts the name in the arity, and a negative one means "at least".
The tests check the tables against a real server's COMMAND.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from flowsim.store.base import RedisError

VERSION = "7.0.15"

_READS = """
    BITCOUNT:-2 BITFIELD_RO:-2 BITPOS:-3 DBSIZE:1 ECHO:2 EXISTS:-2 EXPIRETIME:2 GEODIST:-4 GEOPOS:-2
    GET:2 GETBIT:3 GETRANGE:4 HEXISTS:3 HGET:3 HGETALL:2 HKEYS:2 HLEN:2 HMGET:-3 HRANDFIELD:-2
    HSCAN:-3 HSTRLEN:3 HVALS:2 KEYS:2 LCS:-3 LINDEX:3 LLEN:2 LPOS:-3 LRANGE:4 MGET:-2 PEXPIRETIME:2
    PFCOUNT:-2 PTTL:2 RANDOMKEY:1 SCAN:-2 SCARD:2 SDIFF:-2 SINTER:-2 SINTERCARD:-3 SISMEMBER:3
    SMEMBERS:2 SMISMEMBER:-3 SORT_RO:-2 SRANDMEMBER:-2 SSCAN:-3 STRLEN:2 SUBSTR:4 SUNION:-2 TIME:1
    TOUCH:-2 TTL:2 TYPE:2 WAIT:3 XINFO|CONSUMERS:4 XINFO|GROUPS:3 XINFO|STREAM:-3 XLEN:2 XPENDING:-3
    XRANGE:-4 XREAD:-4 XREVRANGE:-4 ZCARD:2 ZCOUNT:4 ZDIFF:-3 ZINTER:-3 ZINTERCARD:-3 ZLEXCOUNT:4
    ZMSCORE:-3 ZRANDMEMBER:-2 ZRANGE:-4 ZRANGEBYLEX:-4 ZRANGEBYSCORE:-4 ZRANK:3 ZREVRANGE:-4
    ZREVRANGEBYLEX:-4 ZREVRANGEBYSCORE:-4 ZREVRANK:3 ZSCAN:-3 ZSCORE:3 ZUNION:-3
"""
# By the letter that `notify-keyspace-events` has for the events that they cause.
_WRITES = {
    "g": """COPY:-3 DEL:-2 EXPIRE:-3 EXPIREAT:-3 FLUSHALL:-1 FLUSHDB:-1 GETDEL:2 GETEX:-2 PERSIST:2
        PEXPIRE:-3 PEXPIREAT:-3 RENAME:3 RENAMENX:3 UNLINK:-2""",
    "$": """APPEND:3 BITFIELD:-2 BITOP:-4 DECR:2 DECRBY:3 GETSET:3 INCR:2 INCRBY:3 INCRBYFLOAT:3
        MSET:-3 MSETNX:-3 PFADD:-2 PFMERGE:-2 PSETEX:4 SET:-3 SETBIT:4 SETEX:4 SETNX:3
        SETRANGE:4""",
    "h": "HDEL:-3 HINCRBY:4 HINCRBYFLOAT:4 HMSET:-4 HSET:-4 HSETNX:4",
    "l": """BLMOVE:6 BLMPOP:-5 BLPOP:-3 BRPOP:-3 BRPOPLPUSH:4 LINSERT:5 LMOVE:5 LMPOP:-4 LPOP:-2
        LPUSH:-3 LPUSHX:-3 LREM:4 LSET:4 LTRIM:4 RPOP:-2 RPOPLPUSH:3 RPUSH:-3 RPUSHX:-3 SORT:-2""",
    "s": "SADD:-3 SDIFFSTORE:-3 SINTERSTORE:-3 SMOVE:4 SPOP:-2 SREM:-3 SUNIONSTORE:-3",
    "z": """BZMPOP:-5 BZPOPMAX:-3 BZPOPMIN:-3 GEOADD:-5 ZADD:-4
        ZDIFFSTORE:-4 ZINCRBY:4 ZINTERSTORE:-4 ZMPOP:-4 ZPOPMAX:-2 ZPOPMIN:-2 ZRANGESTORE:-5 ZREM:-3
        ZREMRANGEBYLEX:4 ZREMRANGEBYRANK:4 ZREMRANGEBYSCORE:4 ZUNIONSTORE:-4""",
    "t": """XACK:-4 XADD:-5 XAUTOCLAIM:-6 XCLAIM:-6 XDEL:-3 XGROUP|CREATE:-5 XGROUP|CREATECONSUMER:5
        XGROUP|DELCONSUMER:5 XGROUP|DESTROY:4 XGROUP|SETID:-5 XREADGROUP:-7 XTRIM:-4""",
}
# The writes that Redis still takes when its memory is full.
_NEED_NO_MEMORY = """
    BLMPOP BLPOP BRPOP BZMPOP BZPOPMAX BZPOPMIN DEL EXPIRE EXPIREAT FLUSHALL FLUSHDB GETDEL GETEX
    HDEL LMPOP LPOP LREM LTRIM PERSIST PEXPIRE PEXPIREAT RENAME RENAMENX RPOP SMOVE SPOP SREM UNLINK
    XACK XAUTOCLAIM XCLAIM XDEL XGROUP|DELCONSUMER XGROUP|DESTROY XGROUP|SETID XREADGROUP XTRIM
    ZMPOP ZPOPMAX ZPOPMIN ZREM ZREMRANGEBYLEX ZREMRANGEBYRANK ZREMRANGEBYSCORE
"""
# These are about connections, scripts and the server, so `session.py` answers them.
_OF_THE_SERVER = """
    AUTH:-2 CLIENT|GETNAME:2 CLIENT|ID:2 CLIENT|INFO:2 CLIENT|KILL:-3 CLIENT|LIST:-2
    CLIENT|NO-EVICT:3 CLIENT|PAUSE:-3 CLIENT|SETNAME:3 CLIENT|UNBLOCK:-3 CLIENT|UNPAUSE:2
    CONFIG|GET:-3 CONFIG|SET:-4 DISCARD:1 EVAL:-3 EVAL_RO:-3 EVALSHA:-3 EVALSHA_RO:-3 EXEC:1
    HELLO:-1 INFO:-1 MULTI:1 PING:-1 PSUBSCRIBE:-2 PUBLISH:3 PUBSUB|CHANNELS:-2 PUBSUB|NUMPAT:2
    PUBSUB|NUMSUB:-2 PUBSUB|SHARDCHANNELS:-2 PUBSUB|SHARDNUMSUB:-2 PUNSUBSCRIBE:-1 QUIT:-1 RESET:1
    ROLE:1 SCRIPT|EXISTS:-3 SCRIPT|FLUSH:-2 SCRIPT|KILL:2 SCRIPT|LOAD:3 SELECT:2 SPUBLISH:3
    SSUBSCRIBE:-2 SUBSCRIBE:-2 SUNSUBSCRIBE:-1 UNSUBSCRIBE:-1 UNWATCH:1 WATCH:-2
"""


class CommandSpec(NamedTuple):
    name: str  # such as GET or CLIENT|KILL
    arity: int
    event_class: str = ""  # empty unless the command writes
    is_of_the_server: bool = False


def _specs(table: str, event_class: str = "", is_of_the_server: bool = False) -> list[CommandSpec]:
    entries = (entry.split(":") for entry in table.split())
    return [CommandSpec(name, int(arity), event_class, is_of_the_server) for name, arity in entries]


CATALOG: Final = {
    spec.name: spec
    for spec in (
        *_specs(_READS),
        *(spec for letter, table in _WRITES.items() for spec in _specs(table, letter)),
        *_specs(_OF_THE_SERVER, is_of_the_server=True),
    )
}
_WITH_SUBCOMMANDS: Final = {name.partition("|")[0] for name in CATALOG if "|" in name}
# By the first word alone.
WRITES: Final = frozenset(
    name.partition("|")[0] for name, spec in CATALOG.items() if spec.event_class
)
_TAKEN_WHEN_FULL = frozenset(_NEED_NO_MEMORY.split())

# The two errors with which a server turns writes down.
OOM = "OOM command not allowed when used memory > 'maxmemory'."
READONLY = "READONLY You can't write against a read only replica."
ABORTED = "EXECABORT Transaction discarded because of previous errors."
DEMOTED = (
    "UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)"
)


def is_denied(spec: CommandSpec, denial: str) -> bool:
    """Whether a server that answers writes with this error, OOM or READONLY, does so to this."""
    return bool(spec.event_class) and (denial == READONLY or spec.name not in _TAKEN_WHEN_FULL)


def refusal(what: str) -> RedisError:
    """The error for something that Redis can do and flowsim cannot."""
    return RedisError(f"ERR flowsim does not simulate {what}")


def spec_of(words: Sequence[str]) -> CommandSpec:
    """Looks up a command whose name is in capitals, and checks its number of arguments."""
    name = words[0]
    if name in _WITH_SUBCOMMANDS and len(words) > 1:
        name = f"{name}|{words[1].upper()}"
    spec = CATALOG.get(name)
    if spec is None and name not in _WITH_SUBCOMMANDS:
        # Clients look for Redis's opening words when they probe for a feature.
        kind, shown = "subcommand" if "|" in name else "command", name.replace("|", " ")
        raise RedisError(f"ERR unknown {kind} '{shown[:128]}': flowsim does not simulate it")
    if spec is None or (len(words) != spec.arity if spec.arity > 0 else len(words) < -spec.arity):
        raise wrong_arity(name)
    return spec


def wrong_arity(name: str) -> RedisError:
    return RedisError(f"ERR wrong number of arguments for '{name.lower()}' command")

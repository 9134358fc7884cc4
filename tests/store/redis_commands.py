"""Random Redis commands, for comparing the in-process store with a real server."""

from hypothesis import strategies as st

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


def sequences(family, *others):
    choices = {**ARGUMENTS["any"], **ARGUMENTS[family]}
    commands = [st.tuples(st.just(name), *parts).map(flattened) for name, parts in choices.items()]
    commands += [st.sampled_from(each) for each in others]
    return st.lists(st.one_of(commands), min_size=10, max_size=40)

"""Corrects fakeredis where it differs from Redis 7.0, or refuses the form that it gets wrong."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain

from flowsim.store.base import OK, Members, RedisError, Reply
from flowsim.store.catalog import refusal
from flowsim.store.keyspace import WRONG_TYPE

# Sends a command to fakeredis, in a version of the protocol.
Send = Callable[[Sequence[str], int], Reply]

# fakeredis does not tell a status from a string, nor a set from a list.
_REPLY_WITH_OK = frozenset(["MSET", "PFMERGE", "PSETEX", "SETEX", "XGROUP"])
_REPLY_WITH_A_SET = frozenset(["SDIFF", "SINTER", "SPOP", "SUNION"])
_SPARE_KEY = "\0spare"
_ID = r"\d+(-\d+)? "
# The forms that fakeredis gets right, for commands that also have others: the position of an
# argument, and a pattern for the arguments from there on, in capitals and each followed by a space.
_RIGHT_FORMS = {
    "COPY": (3, "(REPLACE )*"),
    "LMOVE": (3, "(LEFT |RIGHT )+"),
    "BLMOVE": (3, r"(LEFT |RIGHT ){2}\S* "),
    "XAUTOCLAIM": (5, rf"({_ID}|- )(COUNT [1-9]\d* |JUSTID )*"),
    "XCLAIM": (5, rf"({_ID})+((IDLE|TIME|RETRYCOUNT) \d+ |FORCE |JUSTID )*"),
    "XDEL": (2, f"({_ID})+"),
    "XPENDING": (3, r"(IDLE \S* )?(\S* \S* \d+ (.* )?)?"),
    "XINFO": (3, "(?!FULL ).*"),
    **dict.fromkeys(["XRANGE", "XREVRANGE"], (4, r"(COUNT [1-9]\d* )?")),
    "ZRANGE": (4, "(?!.*LIMIT ).*|.*BY(SCORE|LEX) .*"),
    "ZRANGESTORE": (5, "(?!.*LIMIT ).*|.*BY(SCORE|LEX) .*"),
}
_STREAM_FACTS = (
    *("length", "radix-tree-keys", "radix-tree-nodes", "last-generated-id"),
    *("max-deleted-entry-id", "entries-added", "recorded-first-entry-id", "groups"),
    *("first-entry", "last-entry"),
)


def send_corrected(send: Send, words: Sequence[str], protocol: int) -> Reply:
    """Runs a command through `send`, and returns the reply that Redis would give."""
    name, upper = words[0], [word.upper() for word in words]
    _check_form(words, upper)
    if name == "XINFO":
        return _stream_info(upper[1], send(words, 3), protocol)
    if name == "ZRANGESTORE":
        # fakeredis would keep the type and the expiry of the key that this replaces.
        stored = send([name, _SPARE_KEY, *words[2:]], protocol)
        send(["RENAME", _SPARE_KEY, words[1]] if stored else ["DEL", words[1]], 2)
        return stored
    if name == "XAUTOCLAIM" and words[5] == "-":
        words = [*words[:5], "0", *words[6:]]
    if name == "XPENDING" and upper[3:4] == ["IDLE"] and "".join(words[4:5]).isdigit():
        # Fakeredis leaves out an entry whose idle time equals the minimum.
        words = [*words[:4], str(int(words[4]) - 1), *words[5:]]
    keys = _streams_read(send, words, upper) if name.startswith("XREAD") else words[1:2]
    if name in ("XAUTOCLAIM", "XCLAIM", "XREADGROUP"):
        reply = _read_as_consumer(send, words, protocol, keys)
    else:
        reply = send(words, protocol)
    if name == "XCLAIM":  # in the order asked for
        asked = [word if "-" in word else f"{word}-0" for word in words[5:]]
        reply.sort(key=lambda entry: asked.index(entry if "JUSTID" in upper[5:] else entry[0]))
    if reply == OK and (name in _REPLY_WITH_OK or (name == "SET" and "GET" not in upper[3:])):
        return OK
    if name in _REPLY_WITH_A_SET and isinstance(reply, list):
        return Members(sorted(reply))
    if name in ("XREAD", "XREADGROUP"):
        return reply or None
    if name == "XPENDING" and len(words) == 3:
        reply[3] = [[consumer, str(pending)] for consumer, pending in sorted(reply[3])] or None
    return reply


def _check_form(words: Sequence[str], upper: list[str]) -> None:
    name = words[0]
    if name in _RIGHT_FORMS:
        start, pattern = _RIGHT_FORMS[name]
        if not re.fullmatch(pattern, "".join(f"{word} " for word in upper[start:]), re.DOTALL):
            raise refusal(f"{name} with the arguments {' '.join(words[start:])[:128]}")


def _streams_read(send: Send, words: Sequence[str], upper: list[str]) -> Sequence[str]:
    """The keys of an XREAD or XREADGROUP, checked, since fakeredis does not check them."""
    rest = words[upper.index("STREAMS") + 1 :] if "STREAMS" in upper else []
    keys = rest[: len(rest) // 2]
    if len(set(keys)) < len(keys):
        raise refusal(f"{words[0]} of the same stream twice")
    for key in keys:
        if (kind := send(["TYPE", key], 2)) not in ("stream", "none"):
            raise RedisError(WRONG_TYPE)
        if kind == "none" and words[0] == "XREADGROUP":
            missing = f"No such key '{key}' or consumer group '{words[2]}'"
            raise RedisError(f"NOGROUP {missing} in XREADGROUP with GROUP option")
    return keys


def _stream_info(subcommand: str, reply: Reply, protocol: int) -> Reply:
    """XINFO's reply, in order of name and without the fields of later versions."""

    def as_map(facts: dict[str, Reply]) -> Reply:
        facts.pop("inactive", None)
        return facts if protocol == 3 else list(chain.from_iterable(facts.items()))

    if subcommand != "STREAM":
        return [as_map(facts) for facts in sorted(reply, key=lambda facts: facts["name"])]
    facts = dict(zip(reply[::2], reply[1::2], strict=True))
    facts["radix-tree-nodes"] = facts["radix-tree-keys"] + 1  # the fewest that it could have
    return as_map({name: facts[name] for name in _STREAM_FACTS})


def _read_as_consumer(
    send: Send, words: Sequence[str], protocol: int, keys: Sequence[str]
) -> Reply:
    """Reads or claims entries. Unlike fakeredis, Redis 7.0 makes no consumer if it gets none."""
    names, new_in = words[2:4], []  # the group and the consumer
    for key in keys:
        with suppress(RedisError):  # the command itself will give the error
            if all(c["name"] != names[1] for c in send(["XINFO", "CONSUMERS", key, names[0]], 3)):
                new_in.append(key)
    reply = send(words, protocol)
    if words[0] == "XREADGROUP":
        served = list(dict(reply or ()))
    else:
        served = list(keys) if (reply if words[0] == "XCLAIM" else reply[1]) else []
    for key in new_in:
        if key not in served:
            send(["XGROUP", "DELCONSUMER", key, *names], 2)
    return reply

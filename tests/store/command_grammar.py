"""Random commands, drawn from the grammar that a real server gives in COMMAND DOCS."""

from two_servers import words

FILLERS = words(
    "SET string1 10;SET string2 abcb EX 50000;RPUSH list1 a b a 10 2;RPUSH list2 3 1 2;"
    "HSET hash1 a 1 b x 10 2.5;HSET hash2 b 1;SADD set1 a b 10;SADD set2 b;"
    "ZADD zset1 1 a 1 b 2.5 10 0 é;ZADD zset2 3 b;PEXPIRE zset2 50000000;"
    "ZADD lex1 0 a 0 b 0 c;ZADD lex2 0 b"
)
# These are slower to make, so only the groups of commands that need them get them.
SPECIAL_FILLERS = {
    "stream": words(
        "XADD stream1 1-1 a 1;XADD stream1 2-0 b 2;XADD stream1 3-1 a 3;XADD stream2 2-0 a 1;"
        "XGROUP CREATE stream1 g 0;XREADGROUP GROUP g c COUNT 2 STREAMS stream1 >"
    ),
    "hyperloglog": words("PFADD hyperloglog1 a b;PFADD hyperloglog2 b c"),
    "geo": words("GEOADD geo1 13.361389 38.115556 a 15.087269 37.502669 b 14 38 10"),
}
SPECIAL_FILLERS["generic"] = [*SPECIAL_FILLERS["hyperloglog"], *SPECIAL_FILLERS["stream"]]
SPECIAL_FILLERS["generic"] += [
    ["SET", f"weight:{member}", -at] for at, member in enumerate(["a", "b", "é", 1, 2, 3, 10])
]

_KEY_TYPES = {"sorted-set": "zset", "bitmap": "string"}
_ANY_KEY = ["string1", "string2", "list1", "list2", "hash1", "set1", "zset1", "zset2", "none"]
_SCORE_BOUNDS = ["-inf", "+inf", "0", "1", "(1", "2.5", "3"]
_LEX_BOUNDS = ["-", "+", "[a", "(a", "[b", "(c"]
_IDS = ["0", "1-1", "2", "2-0", "3-1", "7-7"]
_EXPIRIES = ["90000000", "20000000", "0", "-1"]
_BY_TYPE = {
    "string": ["a", "b", "10", "c", "é", ""],
    "integer": ["0", "1", "1", "2", "3", "-1", "-2", "10"],
    "double": ["0", "1", "2.5", "-1", "0.1", "19.99", "1e3", "inf"],
    "pattern": ["*", "a*", "?", "[ab]", "[^a]*", "string*", "hash*->b", "#", "nosort"],
    "unix-time": ["4000000000000", "1"],
}
# By the name of an argument, or by the command's group and that name.
_BY_NAME = {
    **dict.fromkeys(["seconds", "milliseconds"], _EXPIRIES),
    **dict.fromkeys(["min", "max"], _SCORE_BOUNDS),
    **dict.fromkeys(["id", "lastid", "threshold"], _IDS),
    "cursor": ["0"],
    "timeout": ["1", "0.5", "0", "-1"],
    "encoding": ["u8", "i5", "u2"],
    "operation": ["AND", "OR", "XOR", "NOT"],
    "longitude": ["13.4", "15", "14.2", "200"],
    "latitude": ["38.1", "37", "38"],
    "type": ["string", "zset"],
    **dict.fromkeys(["radius", "width", "height"], ("100", "200", "500", "100000")),
    **dict.fromkeys(["group", "groupname"], ("g", "g", "g", "h")),
    **dict.fromkeys(["consumer", "consumername"], ("c", "d")),
    "min-idle-time": ["0", "0", "90000000"],
    ("bitmap", "value"): ["0", "1", "200"],
    ("stream", "start"): ["-", "-", "(1-1", *_IDS],
    ("stream", "end"): ["+", "+", "(3-1", *_IDS],
}
_WRONG = ["x", "", "-1", "1.5", "0", "NX", "99999999999999999999"]


def as_dict(parts):
    return dict(zip(parts[::2], parts[1::2], strict=True))


def listed_commands(client):
    """The documentation of each command and subcommand, by a name such as CLIENT|KILL."""
    found = {}
    for name, parts in as_dict(client("COMMAND DOCS")).items():
        docs = as_dict(parts)
        subcommands = as_dict(docs.get("subcommands", []))
        found |= {each: as_dict(its) for each, its in subcommands.items()} or {name: docs}
    return {name.upper(): found[name] for name in sorted(found)}


class Grammar:
    def __init__(self, name, docs, chance):
        self._name, self._docs, self._chance = name, docs, chance
        self._group = docs["group"]

    def draw(self):
        """A command that is mostly well formed. Some have a wrong or a missing word."""
        self._count = self._chance.choice(
            [1, 1, 2]
        )  # of each repeated argument, as they must agree
        args = self._sequence(self._docs.get("arguments", []))
        if args and self._chance.random() < 1 / 8:
            at = self._chance.randrange(len(args))
            if args[at] != "weight:*" and not (self._name.endswith("SCAN") and args[at] == "0"):
                args[at] = self._chance.choice(_WRONG)  # but any cursor or pattern is valid
        if self._chance.random() < 1 / 24:
            args = args[:-1]
        return [*self._name.split("|"), *args]

    def _sequence(self, arguments):
        return [word for parts in arguments for word in self._argument(as_dict(parts))]

    def _argument(self, argument):
        flags = [flag.value for flag in argument.get("flags", [])]
        if "optional" in flags and self._chance.random() < 0.6:
            return []
        token = [argument["token"]] if "token" in argument else []
        values = [self._value(argument) for _ in range(self._count if "multiple" in flags else 1)]
        if "multiple_token" in flags:
            return [word for value in values for word in (*token, *value)]
        return [*token, *(word for value in values for word in value)]

    def _value(self, argument):
        match argument["type"]:
            case "pure-token":
                return []
            case "block":
                return self._sequence(argument["arguments"])
            case "oneof":
                return self._argument(as_dict(self._chance.choice(argument["arguments"])))
        name = "by-pattern" if argument.get("token") == "BY" else argument["name"].lower()
        return [self._chance.choice(self._choices(name, argument["type"]))]

    def _choices(self, name, kind):
        if kind == "key":
            usual = "lex" if "LEX" in self._name else _KEY_TYPES.get(self._group, self._group)
            if usual == "generic":
                return [*_ANY_KEY, "stream1", "hyperloglog1"]
            others = ["hash1"] if usual == "lex" else _ANY_KEY[::2]  # LEX needs equal scores
            return [f"{usual}1"] * 18 + [f"{usual}2"] * 9 + ["none"] * 3 + others
        if name == "by-pattern":  # which gives each member a weight of its own
            return ["weight:*"]
        if kind == "unix-time" and self._name == "SET":  # a server deletes a past key at any time
            return _BY_TYPE[kind][:1]
        if name == "numkeys":
            return [str(self._count)]
        if name in ("min", "max") and "LEX" in self._name:
            return _LEX_BOUNDS
        if name == "id" and self._name.startswith(("XREAD", "XGROUP")):
            return [*_IDS, *(">" if self._name == "XREADGROUP" else "$") * 6]
        if self._name in ("ZRANGE", "ZRANGESTORE") and name in ("start", "stop", "min", "max"):
            return ["0", "1", "-1", "2", "3", "(1"]
        return _BY_NAME.get((self._group, name)) or _BY_NAME.get(name) or _BY_TYPE[kind]

"""Redis's wire protocol, for clients that send bytes."""

from collections.abc import Sequence

from flowsim.store.base import Members, Push, RedisError, Reply, Status


def parse_commands(raw: str) -> tuple[list[list[str]], str]:
    """The whole commands at the start of what a client has written, and the rest."""
    commands: list[list[str]] = []
    start = 0
    while (end := raw.find("\r\n", start)) >= 0:
        if raw[start] != "*":  # an inline command, as people type them
            words, at = raw[start:end].split(), end + 2
        else:
            words, at = [], end + 2
            for _ in range(int(raw[start + 1 : end])):
                if (end := raw.find("\r\n", at)) < 0:
                    return commands, raw[start:]
                at = end + 4 + int(raw[at + 1 : end])
                words.append(raw[end + 2 : at - 2])
            if at > len(raw):
                break
        if words:
            commands.append(words)
        start = at
    return commands, raw[start:]


def encode_reply(reply: Reply, protocol: int) -> str:
    """The bytes of a reply in RESP2 or RESP3, as a raw string."""
    if type(reply) is str:
        return f"${len(reply)}\r\n{reply}\r\n"
    if isinstance(reply, list):
        mark = {Push: ">", Members: "~"}.get(type(reply), "*") if protocol == 3 else "*"
        return f"{mark}{len(reply)}\r\n" + "".join([encode_reply(item, protocol) for item in reply])
    if isinstance(reply, int):
        return f":{reply:d}\r\n"
    if reply is None:
        return "_\r\n" if protocol == 3 else "$-1\r\n"
    if isinstance(reply, Status | RedisError):
        line = str(reply).replace("\r", " ").replace("\n", " ")
        return f"{'+' if isinstance(reply, Status) else '-'}{line}\r\n"
    if isinstance(reply, float):
        return f",{reply:.17g}\r\n"
    parts = (encode_reply(part, protocol) for pair in reply.items() for part in pair)
    return f"%{len(reply)}\r\n" + "".join(parts)


def for_resp3(words: Sequence[str], reply: Reply) -> Reply:
    """The reply to one of flowsim's own commands, in the richer types that RESP3 has."""
    name = words[0]
    if reply is None:
        return None
    if name == "HGETALL":
        return dict(zip(reply[::2], reply[1::2], strict=True))
    if name == "SMEMBERS":
        return Members(reply)
    if name == "XREAD":
        return dict(reply)
    if name == "GEOPOS":
        return [place and list(map(float, place)) for place in reply]
    if name == "ZSCORE":
        return float(reply)
    if name in ("ZPOPMIN", "BZPOPMIN"):
        return [*reply[:-1], *map(float, reply[-1:])]
    if name[0] == "Z" and type(reply) is list and "WITHSCORES" in map(str.upper, words[4:]):
        return [[reply[at], float(reply[at + 1])] for at in range(0, len(reply), 2)]
    return reply

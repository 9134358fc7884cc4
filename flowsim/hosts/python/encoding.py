"""Turns redis-py's arguments into the store's words, and replies into what redis-py would read."""

from typing import Any

from flowsim.store.base import RedisError


def as_words(connection: Any, args: Any) -> list[str]:
    words: list[str] = []
    for arg in args:
        if type(arg) is str and arg.isascii():
            words.append(arg)
        elif type(arg) is int:
            words.append(str(arg))
        elif type(arg) is bytes:
            words.append(arg.decode("latin-1"))
        else:
            words.append(str(connection.encoder.encode(arg), "latin-1"))
    return [*words[0].split(), *words[1:]] if " " in words[0] else words


def as_read(reply: object, connection: Any, as_text: bool) -> Any:
    if isinstance(reply, str):
        if as_text and reply.isascii():
            return str(reply)
        encoded = reply.encode("latin-1")
        return connection.encoder.decode(encoded) if as_text else encoded
    if isinstance(reply, list):
        return [as_read(item, connection, as_text) for item in reply]
    if isinstance(reply, dict):
        return dict(as_read([list(pair) for pair in reply.items()], connection, as_text))
    return connection._parser.parse_error(str(reply)) if isinstance(reply, RedisError) else reply

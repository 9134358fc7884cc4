"""The CLIENT commands that list and choose other connections."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flowsim.store.base import RedisError
from flowsim.store.keyspace import SYNTAX_ERROR, integer

_SERVER_ADDRESS = "127.0.0.1:6379"  # only ever shown and compared
_TYPES = ("normal", "pubsub", "master", "replica", "slave")


class ClientRow(NamedTuple):
    """One connection, under the names of the fields that CLIENT LIST has for it."""

    id: int
    name: str
    age: int
    idle: int
    flags: str
    db: int
    sub: int
    psub: int
    ssub: int
    multi: int
    cmd: str
    user: str
    resp: int

    @property
    def fields(self) -> dict[str, object]:
        addresses = {"id": self.id, "addr": f"127.0.0.1:{self.id}", "laddr": _SERVER_ADDRESS}
        return addresses | self._asdict()

    @property
    def type(self) -> str:
        return "pubsub" if "P" in self.flags else "normal"


def client_list(rows: Iterable[ClientRow], filters: Sequence[str] = ()) -> str:
    match [word.lower() for word in filters]:
        case []:
            pass
        case ["type", kind]:
            rows = [row for row in rows if row.type == _checked_type(kind)]
        case ["id", *ids] if ids:
            by_id = {row.id: row for row in rows}
            numbers = [integer(word, "ERR Invalid client ID") for word in ids]
            rows = [by_id[number] for number in numbers if number in by_id]
        case _:
            raise RedisError(SYNTAX_ERROR)
    lines = (" ".join(f"{name}={value}" for name, value in row.fields.items()) for row in rows)
    return "".join(f"{line}\n" for line in lines)


def chosen_to_kill(rows: Iterable[ClientRow], filters: Sequence[str], caller: int) -> list[int]:
    """The ids of the connections that match the filters of CLIENT KILL."""
    if len(filters) % 2:
        raise RedisError(SYNTAX_ERROR)
    wanted = dict(zip(map(str.lower, filters[::2]), filters[1::2], strict=True))
    skips_caller = wanted.pop("skipme", "yes").lower()
    kind = _checked_type(wanted.pop("type")) if "type" in wanted else None
    if skips_caller not in ("yes", "no") or not wanted.keys() <= {"id", "addr", "laddr", "user"}:
        raise RedisError(SYNTAX_ERROR)
    if integer(wanted.get("id", "1"), "ERR client-id should be greater than 0") < 1:
        raise RedisError("ERR client-id should be greater than 0")
    if wanted.get("user", "default") != "default":
        raise RedisError(f"ERR No such user '{wanted['user']}'")
    return [
        row.id
        for row in rows
        if kind in (None, row.type)
        and (row.id != caller or skips_caller == "no")
        and all(str(row.fields[name]) == value for name, value in wanted.items())
    ]


def _checked_type(word: str) -> str:
    if word.lower() not in _TYPES:
        raise RedisError(f"ERR Unknown client type '{word}'")
    return word.lower()

"""What the server says about itself: CONFIG and INFO."""

from collections.abc import Sequence

from flowsim.store.base import OK, RedisError, Reply
from flowsim.store.catalog import VERSION, refusal
from flowsim.store.keyspace import DATABASES, SYNTAX_ERROR, Keyspace
from flowsim.store.notifier import Notifier

_NOTIFY = "notify-keyspace-events"
# What is true of the simulated server. CONFIG SET accepts only these values for them.
_FIXED = {
    "appendonly": "no",
    "databases": str(DATABASES),
    "maxmemory": "0",
    "maxmemory-policy": "noeviction",
    "save": "",
    "timeout": "0",
}
_EVERY_SECTION = {"all", "default", "everything"}


def config_get(notifier: Notifier, names: Sequence[str]) -> dict[str, str]:
    settings = _FIXED | {_NOTIFY: notifier.flags}
    for name in names:
        if name.lower() not in settings:
            raise refusal(f"CONFIG GET {name}. It has {', '.join(settings)}")
    return {name: settings[name.lower()] for name in names}


def config_set(notifier: Notifier, words: Sequence[str]) -> Reply:
    if len(words) % 2:
        raise RedisError(SYNTAX_ERROR)
    changes = dict(zip(map(str.lower, words[::2]), words[1::2], strict=True))
    for name, value in changes.items():
        if name != _NOTIFY and _FIXED.get(name) != value.lower():
            raise refusal(f"CONFIG SET {name}. Only {_NOTIFY} can be changed")
    if _NOTIFY in changes:
        notifier.set_flags(changes[_NOTIFY])
    return OK


def info(keyspace: Keyspace, clients: int, blocked: int, wanted: Sequence[str]) -> str:
    """Answers INFO. Fields that are not simulated, such as `used_memory`, are left out."""
    sections = {
        "server": [f"redis_version:{VERSION}", "redis_mode:standalone"],
        "clients": [f"connected_clients:{clients}", f"blocked_clients:{blocked}"],
        "memory": ["maxmemory:0", "maxmemory_policy:noeviction"],
        "persistence": ["loading:0", "aof_enabled:0"],
        "replication": ["role:master", "connected_slaves:0"],
        "cluster": ["cluster_enabled:0"],
        "keyspace": [
            f"db{number}:keys={len(data)},expires={len(deadlines)},avg_ttl=0"
            for number, (data, deadlines) in sorted(keyspace.databases.items())
            if data
        ],
    }
    names = {name.lower() for name in wanted} or _EVERY_SECTION
    if unknown := sorted(names - sections.keys() - _EVERY_SECTION):
        raise refusal(f"INFO {unknown[0]}")
    return "\r\n".join(
        "\r\n".join([f"# {name.title()}", *lines, ""])
        for name, lines in sections.items()
        if name in names or names & _EVERY_SECTION
    )

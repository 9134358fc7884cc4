"""What the server says about itself: CONFIG and INFO."""

import re
from collections.abc import Callable, Sequence

from flowsim.store.base import OK, RedisError, Reply
from flowsim.store.catalog import VERSION, refusal
from flowsim.store.keyspace import DATABASES, SYNTAX_ERROR
from flowsim.store.maxmemory import POLICIES, Policy, size_in_bytes
from flowsim.store.memory import MemoryEngine
from flowsim.store.notifier import Notifier

_NOTIFY, _LIMIT, _POLICY = _CHANGEABLE = "notify-keyspace-events", "maxmemory", "maxmemory-policy"
# What is true of the simulated server. CONFIG SET accepts only these values for them.
_FIXED = {"appendonly": "no", "databases": str(DATABASES), "save": "", "timeout": "0"}
_EVERY_SECTION = {"all", "default", "everything"}


class Settings:
    def __init__(self, engine: MemoryEngine, notifier: Notifier) -> None:
        # Called to change the memory limit and its policy. It may refuse with a RedisError.
        self.limit_memory: Callable[[int, Policy], None] = _cannot_limit
        # The limit and the policy in redis.conf, to which a restart goes back.
        self.in_file: tuple[int, Policy] = 0, "noeviction"
        self._keyspace = engine.keyspace
        self._memory = engine.memory
        self._notifier = notifier

    def reset(self) -> None:
        """Undoes each CONFIG SET."""
        self._notifier.set_flags("")
        self._memory.evicted_keys = 0
        self._change_limit(*self.in_file)

    def get(self, names: Sequence[str]) -> dict[str, str]:
        memory = self._memory
        settings = _FIXED | {_LIMIT: str(memory.limit), _POLICY: memory.policy}
        settings[_NOTIFY] = self._notifier.flags
        for name in names:
            if name.lower() not in settings:
                raise refusal(f"CONFIG GET {name}. It has {', '.join(settings)}")
        return {name: settings[name.lower()] for name in names}

    def set(self, words: Sequence[str]) -> Reply:
        if len(words) % 2:
            raise RedisError(SYNTAX_ERROR)
        changes = dict(zip(map(str.lower, words[::2]), words[1::2], strict=True))
        for name, value in changes.items():
            if name not in _CHANGEABLE and _FIXED.get(name) != value.lower():
                raise refusal(f"CONFIG SET {name}. Only {', '.join(_CHANGEABLE)} can be changed")
        limit = changes.get(_LIMIT, str(self._memory.limit))
        if not re.fullmatch(r"(?ai)\d{1,9}[kmg]?b?|\d{1,18}b?", limit):
            raise _failure(_LIMIT, "argument must be a memory value")
        wanted = changes.get(_POLICY, self._memory.policy).lower()
        if (policy := next((each for each in POLICIES if each == wanted), None)) is None:
            choices = ", ".join(POLICIES)
            raise _failure(_POLICY, f"argument(s) must be one of the following: {choices}")
        if _NOTIFY in changes:
            self._notifier.set_flags(changes[_NOTIFY])
        self._change_limit(size_in_bytes(limit), policy)
        return OK

    def info(self, clients: int, blocked: int, is_replica: bool, wanted: Sequence[str]) -> str:
        """Answers INFO. Fields that are not simulated, such as `used_cpu_sys`, are left out."""
        names = {name.lower() for name in wanted} or _EVERY_SECTION
        is_all = bool(names & _EVERY_SECTION)
        sections = {
            "server": [f"redis_version:{VERSION}", "redis_mode:standalone"],
            "clients": [f"connected_clients:{clients}", f"blocked_clients:{blocked}"],
            "memory": self._memory_fields(bool(wanted)) if is_all or "memory" in names else [],
            "persistence": ["loading:0", "aof_enabled:0"],
            "stats": [f"evicted_keys:{self._memory.evicted_keys}"],
            "replication": [f"role:{'slave' if is_replica else 'master'}", "connected_slaves:0"],
            "cluster": ["cluster_enabled:0"],
            "keyspace": [
                f"db{number}:keys={len(data)},expires={len(deadlines)},avg_ttl=0"
                for number, (data, deadlines) in sorted(self._keyspace.databases.items())
                if data
            ],
        }
        if unknown := sorted(names - sections.keys() - _EVERY_SECTION):
            raise refusal(f"INFO {unknown[0]}")
        return "\r\n".join(
            "\r\n".join([f"# {name.title()}", *lines, ""])
            for name, lines in sections.items()
            if is_all or name in names
        )

    def _memory_fields(self, is_asked_for: bool) -> list[str]:
        memory = self._memory
        used = memory.used() if is_asked_for else memory.roughly_used()
        return [
            *(f"used_memory:{used}", f"used_memory_human:{_human(used)}"),
            *(f"maxmemory:{memory.limit}", f"maxmemory_human:{_human(memory.limit)}"),
            f"maxmemory_policy:{memory.policy}",
        ]

    def _change_limit(self, limit: int, policy: Policy) -> None:
        if (limit, policy) != (self._memory.limit, self._memory.policy):
            self.limit_memory(limit, policy)


def _cannot_limit(_limit: int, _policy: Policy) -> None:
    raise refusal("CONFIG SET maxmemory without a clock")


def _failure(name: str, problem: str) -> RedisError:
    return RedisError(f"ERR CONFIG SET failed (possibly related to argument '{name}') - {problem}")


def _human(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.2f}{' KMGTP'[power]}" if power else f"{size}B"

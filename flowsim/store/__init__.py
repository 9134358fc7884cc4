"""Runs Lua scripts over a store. This layer knows Redis, not jobs."""

from flowsim.store.base import Engine
from flowsim.store.memory import MemoryEngine
from flowsim.support.errors import InputError


def open_engine(name: str) -> Engine:
    if name == "memory":
        return MemoryEngine()
    from flowsim.store import remote  # redis-py takes longer to import than most runs

    if name == "fakeredis":
        return remote.fake_engine()
    if name == "redis":
        return remote.server_engine(None)
    if name.startswith(("redis://", "rediss://", "unix://")):
        return remote.server_engine(name)
    shown = repr(name) if name.isalnum() else "that"  # a mistyped URL may hold a password
    raise InputError(
        f"{shown} is not an engine. Choose memory, fakeredis, redis, or a URL that starts with"
        " redis://, rediss:// or unix://."
    )

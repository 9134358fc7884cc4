"""Runs Lua scripts over a store. This layer knows Redis, not jobs."""

from flowsim.engine.base import Engine
from flowsim.engine.memory import MemoryEngine
from flowsim.errors import InputError


def open_engine(name: str) -> Engine:
    if name == "memory":
        return MemoryEngine()
    # The name is not repeated, since a URL may hold a password.
    raise InputError("the only engine is 'memory'.")

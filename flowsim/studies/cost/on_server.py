"""Measures a run's memory and its longest block on a real Redis."""

from collections.abc import Callable
from dataclasses import dataclass

from flowsim.client.connection import Connection


@dataclass
class ServerCost:
    """What a run cost a real server. Times are in real milliseconds.

    The prelude is the Lua that flowsim puts before each script. `longest_block` includes its time,
    but `memory` leaves out its keys.
    """

    memory: int = 0
    longest_block: float = 0
    longest_call: str = ""
    prelude_memory: int = 0
    prelude_commands: int = 0
    prelude_time: float = 0


def measure_on_server(
    connection: Connection, fullest_at: int, run: Callable[[], object]
) -> ServerCost:
    """Calls `run` and times each script. Memory is read once, after script number `fullest_at`."""
    from flowsim.store.remote import RemoteEngine

    engine, cost = connection.engine, ServerCost()
    assert isinstance(engine, RemoteEngine)
    cost.prelude_time = 1000 * engine.start_timing()
    blocked = 0.0

    def after_script(script: str) -> None:
        nonlocal blocked
        if connection.began_a_call:
            blocked = 0
        blocked += 1000 * engine.last_call_seconds
        if blocked > cost.longest_block:
            cost.longest_block, cost.longest_call = blocked, connection.call_name(script)
        cost.prelude_commands += engine.last_call_extra_commands
        if connection.scripts_run == fullest_at:
            cost.memory, cost.prelude_memory = engine.memory_in_use()

    connection.after_script = after_script
    run()
    return cost

"""Simulate BullMQ flows in virtual time, on BullMQ's own Lua scripts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowsim.support.errors import (
    BullMQError,
    DelayedError,
    InputError,
    RateLimitError,
    UnrecoverableError,
    WaitingChildrenError,
    WaitingError,
)

__all__ = [
    "AsyncJob",
    "BullMQError",
    "DelayedError",
    "FlowJob",
    "FlowProducer",
    "InputError",
    "Job",
    "Queue",
    "RateLimitError",
    "Result",
    "Simulation",
    "UnrecoverableError",
    "WaitingChildrenError",
    "WaitingError",
    "Worker",
    "bench",
    "capture",
    "compare",
    "explain",
    "explore",
    "fewest_workers",
    "load",
    "load_result",
    "redis_cost",
    "run",
    "run_app",
    "sweep",
    "trees",
]

if TYPE_CHECKING:
    from flowsim import trees
    from flowsim.client.awaitable import AsyncJob
    from flowsim.client.flow_producer import FlowProducer
    from flowsim.client.job import Job
    from flowsim.client.options import FlowJob
    from flowsim.client.queue import Queue
    from flowsim.live.capture import capture
    from flowsim.live.triage.triage import explain
    from flowsim.results.result import Result, load_result
    from flowsim.scenario.running import load, run, run_app
    from flowsim.search.explore import explore
    from flowsim.simulation.handles import Worker
    from flowsim.simulation.simulation import Simulation
    from flowsim.studies.cost.bench import bench
    from flowsim.studies.cost.redis_cost import redis_cost
    from flowsim.studies.policies import compare
    from flowsim.studies.sweeps.capacity import fewest_workers
    from flowsim.studies.sweeps.sweep import sweep
else:
    # Imported on first use, so that `flowsim --help` is quick.
    _HOMES = {
        "AsyncJob": "client.awaitable",
        "FlowJob": "client.options",
        "FlowProducer": "client.flow_producer",
        "Job": "client.job",
        "Queue": "client.queue",
        "Result": "results.result",
        "Simulation": "simulation.simulation",
        "Worker": "simulation.handles",
        "bench": "studies.cost.bench",
        "fewest_workers": "studies.sweeps.capacity",
        "redis_cost": "studies.cost.redis_cost",
        "sweep": "studies.sweeps.sweep",
        "capture": "live.capture",
        "compare": "studies.policies",
        "explain": "live.triage.triage",
        "explore": "search.explore",
        "load_result": "results.result",
        "load": "scenario.running",
        "run_app": "scenario.running",
        "run": "scenario.running",
    }

    def __getattr__(name: str) -> Any:
        if name == "trees":
            return import_module("flowsim.trees")
        if name not in _HOMES:
            raise AttributeError(f"module 'flowsim' has no attribute {name!r}")
        return getattr(import_module(f"flowsim.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

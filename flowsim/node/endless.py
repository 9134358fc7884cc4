"""Tells a Node application that will never end from one that is merely long."""

from collections.abc import Set

from flowsim.hosts.world import World

# How much a turn counts with the guard, where one call of a Python function counts 1. An interval
# that fires beside a running processor counts less, since the processor may be waiting for it.
_EFFORT_OF_A_TURN = 10
_EFFORT_BESIDE_A_PROCESSOR = 1
_MOST_TIMERS_THAT_ADD_JOBS = 10_000


class EndlessWatch:
    def __init__(self, world: World, name: str, patience: float) -> None:
        self._guard = world.guard
        self._jobs = world.recorder.jobs
        self._name = name
        self._patience = patience
        self._jobs_at_last_timer = 0
        self._timers_that_added_jobs = 0

    def count_turn(self, is_busy: bool, fired: Set[str]) -> None:
        if not is_busy:
            self._guard.code_woke(_EFFORT_OF_A_TURN, self._name)
        elif fired == {"interval"}:
            self._guard.code_woke(_EFFORT_BESIDE_A_PROCESSOR, self._name)
        else:
            self._guard.processor_woke()
        if fired and not is_busy and len(self._jobs) > self._jobs_at_last_timer:
            self._jobs_at_last_timer = len(self._jobs)
            self._timers_that_added_jobs += 1
            if self._timers_that_added_jobs > self._patience * _MOST_TIMERS_THAT_ADD_JOBS:
                self._guard.ask_for_horizon(f"{self._name} keeps adding jobs on a timer")

"""Tells a Node application that will never end from one that is merely long."""

from collections.abc import Iterable, Set

from flowsim.hosts.world import World
from flowsim.timing.clock import Timer

# How much a turn counts with the guard, where one call of a Python function counts 1. An interval
# that fires beside a running processor counts less, since the processor may be waiting for it.
_EFFORT_OF_A_TURN = 10
_EFFORT_BESIDE_A_PROCESSOR = 1
# Jobs that repeat for ever are given this many starts, in case the application ends by itself.
# While it waits for a timer of its own, they are given up to a hundred times as many.
_REPEATS_PER_REVIEW = 200
_MOST_REVIEWS = 100
_MOST_TIMERS_THAT_ADD_JOBS = 10_000
_SAY_WHEN = "so say when to stop, with `until` in a scenario or with --until"


class EndlessWatch:
    def __init__(self, world: World, name: str, patience: float) -> None:
        self._guard = world.guard
        self._jobs = world.recorder.jobs
        self._name = name
        self._patience = patience
        self._reviews = 0
        self._oldest_timer: Timer | None = None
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
                self._stop(f"{self._name} keeps adding jobs on a timer")

    def count_repeats(self, starts: int, timers: Iterable[Timer]) -> None:
        """Stop the run if jobs repeat for ever. `timers` are the application's, oldest first."""
        if starts >= (self._reviews + 1) * _REPEATS_PER_REVIEW * self._patience:
            oldest = next(iter(timers), None)
            is_waiting = oldest is not None and (not self._reviews or oldest is self._oldest_timer)
            self._reviews, self._oldest_timer = self._reviews + 1, oldest
            if not is_waiting or self._reviews >= _MOST_REVIEWS:
                self._stop(f"{self._name} has repeatable jobs or schedulers")

    def _stop(self, reason: str) -> None:
        if not self._guard.has_horizon:
            self._guard.stop(f"{reason}, {_SAY_WHEN}")

"""The `main` of a Python application, as a host."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import orjson

from flowsim.hosts.failures import waiting_place
from flowsim.hosts.host import Host
from flowsim.hosts.python.workers import AppWorkers
from flowsim.patching.owners import Killed, stops_the_run
from flowsim.record.format import APP, WorkerRow
from flowsim.support.errors import APP_RAISED, InputError
from flowsim.support.frames import note_users_code
from flowsim.support.validation import brief
from flowsim.timing.guard import APPLICATIONS_GENERATION


def _as_json(value: object) -> Any:
    try:
        return orjson.loads(orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS))
    except TypeError:  # orjson refuses some values, such as a tuple for a key
        return repr(value)


class Application(Host):
    """A fault on this hits the whole process, with its workers."""

    name = APP
    is_application = True

    def __init__(self, workers: AppWorkers, main: Callable[[], Awaitable[Any]]) -> None:
        self.clock = workers.world.clock
        self._world = workers.world
        self._workers = workers
        self._main = main
        note_users_code(main)
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if not self.started and self.alive:
            self.started = True
            self._task = self._world.loop.spawn(self._run(), self, APPLICATIONS_GENERATION)

    def crash(self) -> None:
        self.alive, self.closing, self._task = False, True, None
        self._workers.kill(self)
        for worker in self._workers.lives.values():
            worker.crash()

    def close(self) -> None:
        """No signal reaches an application, so it is cancelled, as Ctrl-C would cancel it."""
        self.closing = True
        if self._task is not None:
            self._task.cancel()

    def successor(self) -> "Application":
        self._workers.start_afresh()
        return Application(self._workers, self._main)

    def rows(self) -> list[WorkerRow]:
        return []

    def freeze(self, until: int) -> None:
        super().freeze(until)
        for worker in self._workers.lives.values():
            worker.freeze(until)

    def thaw(self) -> None:
        self._world.loop.release(self)

    def sharing_its_loop(self) -> list[Host]:
        return self._workers.living_hosts()

    def shut_down(self) -> None:
        self.alive = False
        for worker in self._workers.lives.values():
            worker.shut_down()
        self._world.loop.drop_timers(self)

    def unfinished_business(self) -> str | None:
        if self._task is None or self._task.done():
            return None
        line = waiting_place(self._task.get_coro())
        place = f" at {line}" if line else ""
        if self._world.guard.polled_in_vain:
            return (
                f"The application kept polling{place} with nothing left to happen, and was"
                " stopped. If it would have gone on to act, raise `patience`."
            )
        return f"The application is still waiting{place}."

    async def _run(self) -> None:
        world = self._world
        try:
            if not inspect.isawaitable(started := self._main()):
                problem = f"an application must give a coroutine, and it gave {brief(started)}."
                raise InputError(
                    f"{problem} Declare it `async def`. If it builds a Simulation, annotate it"
                    " `-> Simulation`."
                )
            value = await started
        except BaseException as error:
            if world.is_closed or isinstance(error, GeneratorExit | Killed):
                raise
            self.shut_down()
            if self.closing and isinstance(error, asyncio.CancelledError):
                return
            if not stops_the_run(error):
                error.add_note(APP_RAISED)
            world.stop_run(error)
        if not world.is_closed:
            world.notes.call(APP, "main", _as_json(value))
            world.notes.returned = value
            self.shut_down()  # its workers end with `main`, as in a process that exits

"""An application as a part of a world."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from threading import RLock
from typing import Any, NoReturn
from unittest.mock import patch

import bullmq
import orjson
from bullmq.event_emitter import EventEmitter
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from flowsim.errors import APP_RAISED
from flowsim.hosts.python.idling import Main
from flowsim.hosts.python.links import Links
from flowsim.hosts.python.surroundings import Surroundings, users_place
from flowsim.hosts.world import World
from flowsim.record import APP, CallRow
from flowsim.store.open_store import OpenStoreEngine
from flowsim.timing.event_loop import stops_the_run

# The jobs that `main` adds count towards the guard against endless runs, about 100,000 of them.
_GENERATION = 10
# The replacements hold for the whole process, so threads take turns.
_PATCHING = RLock()


def _no_shield(_awaitable: object) -> NoReturn:
    raise RuntimeError("the simulation is closed")


def _as_json(value: object) -> Any:
    try:
        return orjson.loads(orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS))
    except TypeError:  # such as a tuple for a key
        return repr(value)


class Application:
    def __init__(
        self, world: World, main: Callable[..., Awaitable[Any]], args: list[Any], patience: float
    ) -> None:
        engine = world.connection.engine
        assert isinstance(engine, OpenStoreEngine)
        self._world = world
        self._engine = engine
        self._owner = Main(world, patience)
        self.workers = self._owner.workers
        self._links = Links(world, engine, self._owner.note_request)
        self.release_connections = self._links.release_connections
        self.socket_timeouts = self._links.socket_timeouts
        own_variables = getattr(inspect.unwrap(getattr(main, "func", main)), "__globals__", {})
        self._surroundings = Surroundings(world, [own_variables])
        self._task: asyncio.Task[None] | None = None

        def start() -> None:
            self._owner.note_change()
            self._task = world.loop.spawn(self._run(main, args), self._owner, _GENERATION)

        world.clock.after(0, start)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            _PATCHING,
            self._engine.in_virtual_time(),
            self._surroundings.in_place(),
            patch.multiple(AbstractConnection, **self._links.replacements()),
            patch.multiple(Redis, **self._links.client_replacements()),
            patch.multiple(bullmq.Worker, **self.workers.replacements()),
            patch.object(EventEmitter, "emit", lambda *args, **kw: self.workers.emit(*args, **kw)),
            # At the end all tasks are cancelled, and the client would wait on shielded ones.
            patch.object(asyncio, "shield", _no_shield) if self._world.is_closed else nullcontext(),
        ):
            yield

    def close(self) -> None:
        self._owner.end()

    @property
    def waiting_in_vain(self) -> str | None:
        """Where `main` is, if it has not returned."""
        if self._task is None or self._task.done():
            return None
        frames = []
        awaited: Any = self._task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append(frame)
            awaited = getattr(awaited, "cr_await", None)
        place = users_place(reversed(frames))
        if self._owner.gave_up:
            return (
                f"The application kept polling{place} with nothing left to happen, and was"
                " stopped. If it would have gone on to act, raise `patience`."
            )
        return f"The application is still waiting{place}."

    async def _run(self, main: Callable[..., Awaitable[Any]], args: list[Any]) -> None:
        world = self._world
        try:
            value = await main(*args)
        except BaseException as error:
            if world.is_closed or isinstance(error, GeneratorExit):
                raise
            if not stops_the_run(error):
                error.add_note(APP_RAISED)
            self._owner.end()
            world.loop.stop_run(error)
        if not world.is_closed:
            world.calls.append(CallRow(world.clock.now, APP, "main", _as_json(value), None))
            self._owner.end()  # as a process does

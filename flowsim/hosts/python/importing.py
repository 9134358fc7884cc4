"""Points redis-py at the simulated Redis. It is slow to import, so only users import it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from flowsim.hosts.world import World
from flowsim.support.patches import unpatched


@contextmanager
def redis_clients(world: World) -> Iterator[None]:
    """In force at once if redis-py is loaded, or else as soon as users' code imports it."""
    with ExitStack() as contexts:

        def patch() -> None:
            from flowsim.hosts.python.links import links_of, redis_patches

            contexts.enter_context(redis_patches().applied(links_of(world)))

        if "redis" in sys.modules:
            patch()
        else:
            sys.meta_path.insert(0, finder := _AfterImport("redis", patch))
            contexts.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    """An import hook that calls `action` once this thread has imported a package."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._wanted = package, threading.get_ident()
        self._action = action

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        if (name, threading.get_ident()) != self._wanted:
            return None
        spec: Any = PathFinder.find_spec(name)

        def execute(module: ModuleType) -> None:
            del spec.loader.exec_module
            with unpatched():
                spec.loader.exec_module(module)
            self._action()

        spec.loader.exec_module = execute
        return spec  # type: ignore[no-any-return]

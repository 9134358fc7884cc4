"""Patches a library only if users' code uses it, since importing one is slow."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from flowsim.support.patches import this_thread

Patcher = Callable[[], AbstractContextManager[object]]


@contextmanager
def once_imported(patchers: Mapping[str, Patcher]) -> Iterator[None]:
    """Enters each package's patcher now if it is loaded, or else as soon as this run imports it."""
    with ExitStack() as entered:
        hook = _ImportHook(dict(patchers), entered)
        hook.patch_those_loaded()
        sys.meta_path.insert(0, hook)
        entered.callback(sys.meta_path.remove, hook)
        yield


class _ImportHook:
    def __init__(self, waiting: dict[str, Patcher], entered: ExitStack) -> None:
        self._waiting = waiting
        self._entered = entered
        self._run = this_thread.contexts

    def patch_those_loaded(self) -> None:
        for name in [name for name in self._waiting if sys.modules.get(name) is not None]:
            self._entered.enter_context(self._waiting.pop(name)())

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        if name not in self._waiting or this_thread.contexts is not self._run:
            return None
        spec = PathFinder.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader

        def execute(module: ModuleType) -> None:
            del loader.exec_module
            patcher = self._waiting.pop(name)
            loader.exec_module(module)
            self._entered.enter_context(patcher())

        loader.exec_module = execute
        return spec

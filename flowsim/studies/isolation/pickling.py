"""Copies of the user's objects: for the next run, or for another process."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from types import ModuleType
from typing import Any

import cloudpickle

_CLIENT_OPTIONS = {
    *("host", "port", "db", "decode_responses"),
    *("encoding", "protocol", "socket_timeout"),
}


class ModuleCopy:
    """A module that was sent by value. It shares its variables with the module's functions."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _counter(text: str) -> Iterator[float]:
    """Makes an `itertools.count` from its repr."""
    numbers = text.removeprefix("count(").removesuffix(")").split(", ")
    return itertools.count(*(int(n) if n.lstrip("-").isdecimal() else float(n) for n in numbers))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        kind: Any = type(obj)
        match kind.__module__, kind.__name__:
            # An application's clients hold locks but no state, so each run gets new ones.
            case "bullmq.queue", "Queue":
                return kind, (obj.name, obj.opts)
            case "bullmq.flow_producer", "FlowProducer":
                return kind, (obj.opts,)
            case "redis.asyncio.client" | "redis.client", "Redis":
                given = obj.connection_pool.connection_kwargs
                return partial(kind, **{key: given[key] for key in _CLIENT_OPTIONS & {*given}}), ()
            case "itertools", "count":  # Python 3.14 no longer pickles it
                return _counter, (repr(obj),)
        if kind is ModuleType and obj.__name__ in cloudpickle.list_registry_pickle_by_value():
            variables = {name: value for name, value in vars(obj).items() if name[:2] != "__"}
            return ModuleCopy, (self.globals_ref.setdefault(id(vars(obj)), {}),), variables
        return super().reducer_override(obj)


def dumps(value: object, persistent_id: Callable[[object], int | None] | None = None) -> bytes:
    """Pickles a value. `persistent_id` gives a number for each object to share and not copy."""
    sharing = {"persistent_id": staticmethod(persistent_id)} if persistent_id else {}
    type("Pickler", (_Pickler,), sharing)(file := BytesIO()).dump(value)
    return file.getvalue()


@contextmanager
def by_value(module_names: Sequence[str]) -> Iterator[None]:
    """Pickle the code of these modules, so that the receiver need not be able to import them."""
    names = set(module_names) - cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)

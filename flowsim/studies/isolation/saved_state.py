"""Finds the variables that the user's functions can reach, and puts them back after a run.

Containers and the user's own objects are restored in place, so whatever refers to them still
does. A library's object, whose insides are unknown, is swapped for a copy during the run.
"""

import gc
import pickle
import re
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, partial
from io import BytesIO
from operator import is_
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any
from uuid import UUID

from flowsim.studies.isolation.modules import UserModules
from flowsim.studies.isolation.pickling import ModuleCopy, dumps
from flowsim.support.errors import InputError

_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes, range, object])
_UNCHANGING = (date, time, timedelta, Decimal, Enum, PurePath, UUID, re.Pattern)
# Modules whose objects keep all their state in ordinary attributes.
_TRANSPARENT = ("types", "collections", "queue", "unittest.mock", "asyncio.locks", "asyncio.queues")
# Modules whose objects cannot be copied, but hold nothing that a run should reset, such as locks.
_STATELESS = ("_thread", "threading", "logging", "concurrent", "contextvars", "_contextvars", "ssl")
_UNSET = object()

Setter = Callable[[Any], object]
# A module or a class, the name of one of its variables, and the value.
Variable = tuple[Any, str, Any]


class SavedState:
    """The state of all objects that some functions can reach, as it was when this was made."""

    def __init__(self, functions: Iterable[Any], modules: UserModules) -> None:
        self._variables: dict[Any, dict[str, Any]] = {}
        self._modules = modules
        self._restorers: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = list(functions)
        self._namespaces: set[int] = set()
        self._places: list[tuple[Setter, Any]] = []  # each object, and how to replace it there
        self._copied: set[int] = set()  # the ids of the objects that each run gets a copy of
        self._library_own: set[int] = set()  # the ids of libraries' globals, which are left alone
        # The classes of the objects that may hold state, but that all runs must share.
        self.shared_objects: dict[str, None] = {}
        while self._pending:
            if type(value := self._pending.pop()) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        self._places = [place for place in self._places if self._is_copied(place[1])]
        self._copies = dumps([value for _, value in self._places], self._shared_id)

    def variables(self) -> Iterator[Variable]:
        """The variables that were reached in the user's modules and classes."""
        for holder, variables in self._variables.items():
            for name, value in variables.items():
                if id(value) not in self._library_own:
                    yield holder, name, value

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        loaded = set(sys.modules)
        try:
            for (put, _), copy in zip(self._places, self._load(self._copies), strict=True):
                put(copy)
            yield
        finally:
            for restore in self._restorers:
                restore()
            # A module that this run imported is imported afresh by the next.
            for name in filter(self._modules.include_name, sys.modules.keys() - loaded):
                package, _, child = name.rpartition(".")
                getattr(sys.modules.get(package), "__dict__", {}).pop(child, None)
                del sys.modules[name]

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType | ModuleCopy):
            if kind is ModuleCopy or self._modules.include(vars(value)):
                self._visit_globals(vars(value), [n for n in vars(value) if n[:2] != "__"])
        elif issubclass(kind, type):
            if self._modules.include_name(value.__module__):
                self._visit_class(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is CellType:
            self._keep_attribute(value, "cell_contents")
        elif kind.__name__ == "_lru_cache_wrapper":
            self._visit_cache(value)
        else:
            is_container = self._visit_container(value)
            self._pending += (parts := _parts(value))
            if kind.__module__ in _TRANSPARENT or self._modules.include_name(kind.__module__):
                self._visit_instance(value)
            elif not (is_container or parts or issubclass(kind, (tuple, frozenset, *_UNCHANGING))):
                self._visit_library_object(value)

    def _hold(self, items: Iterable[tuple[Any, Any]], put: Callable[[Any, Any], object]) -> None:
        for key, value in items:
            if type(value) not in _PLAIN:
                self._pending.append(value)
                self._places.append((partial(put, key), value))

    def _visit_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self._namespaces:
            self._namespaces.add(id(namespace))
            self._restorers.append(partial(_restore_names, namespace, dict(namespace)))
        known = {}
        module = sys.modules.get(namespace.get("__name__", ""))
        if getattr(module, "__dict__", None) is namespace:
            known = self._variables.setdefault(module, {})
        new = {name: namespace[name] for name in names if name in namespace and name not in known}
        known.update(new)
        self._hold(new.items(), namespace.__setitem__)

    def _visit_function(self, function: FunctionType) -> None:
        self._pending.append(vars(function).get("__wrapped__"))  # under a library's decorator
        if not self._modules.include(function.__globals__):
            return
        names = list(dict.fromkeys(_names_in(function.__code__)))
        self._visit_globals(function.__globals__, [name for name in names if name[:2] != "__"])
        # It may import a module when it is called.
        package = function.__globals__.get("__package__")
        for name in names:
            self._pending += sys.modules.get(name), sys.modules.get(f"{package}.{name}")
        self._pending += *(function.__closure__ or ()), function.__kwdefaults__, vars(function)
        if function.__defaults__:
            self._keep_attribute(function, "__defaults__")

    def _visit_class(self, kind: type) -> None:
        self._restorers.append(partial(_restore_class, kind, dict(vars(kind))))
        self._pending += kind.__bases__
        data = self._variables.setdefault(kind, {})
        for name, value in vars(kind).items():
            if type(value) is FunctionType or (hasattr(value, "__get__") and _parts(value)):
                self._pending.append(value)
            elif not (name[:1] == name[-1:] == "_" or hasattr(value, "__get__")):
                data[name] = value
            elif hasattr(value, "cache_clear"):
                self._pending.append(value)
        self._hold(data.items(), partial(setattr, kind))

    def _visit_instance(self, value: Any) -> None:
        self._pending += type(value), getattr(value, "__dict__", None)
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind):
                for name, member in vars(kind).items():
                    if type(member) is MemberDescriptorType:
                        self._keep_attribute(value, name)

    def _keep_attribute(self, holder: object, name: str) -> None:
        value = _attribute(holder, name)
        self._restorers.append(partial(_restore_attribute, holder, name, value))
        self._hold([(name, value)], partial(object.__setattr__, holder))

    def _visit_container(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, dict):
            self._restorers.append(partial(_restore_dict, value, dict(value.items())))
            self._hold(value.items(), value.__setitem__)
        elif issubclass(kind, list | deque | bytearray):
            self._restorers.append(partial(_restore_sequence, value, list(value)))
            self._hold(enumerate(value), value.__setitem__)
        elif issubclass(kind, set):
            self._restorers.append(partial(_restore_set, value, set(value)))
            self._pending += value
        return issubclass(kind, dict | list | deque | bytearray | set)

    def _visit_cache(self, cache: Any) -> None:
        """Saves a `functools` cache.

        A bounded one has a linked list that cannot be restored, so it is emptied after each run.
        """
        if not self._modules.include_name(cache.__module__ or ""):
            return
        misses = [cache.cache_info().misses]

        def forget_new_entries() -> None:
            if cache.cache_info().misses != misses[0]:
                cache.cache_clear()
                misses[0] = 0

        self._restorers.insert(0, forget_new_entries)
        for part in gc.get_referents(cache):
            first = next(iter(part.values()), None) if type(part) is dict else None
            if type(first).__name__ != "_lru_list_elem":
                self._pending.append(part)

    def _visit_library_object(self, value: Any) -> None:
        kind = type(value)
        home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        if kind.__module__ == "typing" or any(each is value for each in home.values()):
            self._library_own.add(id(value))  # such as os.environ
            return
        try:
            if self._load(dumps(value, partial(self._shared_id, copying=value))) is not value:
                self._copied.add(id(value))
        except Exception:
            if issubclass(kind, Generator) or kind.__module__ == "sqlite3":
                raise InputError(
                    "each run needs its own copy of what the functions use, but a"
                    f" {kind.__name__} object cannot be copied. Make it inside the function."
                ) from None
            if kind.__module__.partition(".")[0] not in _STATELESS:
                self.shared_objects[kind.__name__] = None

    def _is_copied(self, value: Any) -> bool:
        """Whether each run gets a copy of this.

        A tuple or a bound method cannot be changed in place, so it is copied if any part of it is.
        """
        if id(value) not in self._copied and any(map(self._is_copied, _parts(value))):
            self._copied.add(id(value))
        return id(value) in self._copied

    def _shared_id(self, value: Any, copying: object = None) -> int | None:
        """pickle's `persistent_id`: the id of an object that copies share, or None to copy it."""
        if value is copying or id(value) in self._copied:
            return None
        if id(value) in self._seen:
            return id(value)
        if isinstance(value, FunctionType | ModuleType | type) or type(value) is object:
            self._seen[id(value)] = value
            if type(value) is not object:  # a bare `object()` is a sentinel, with no state
                self._visit(value)
            return id(value)
        return None

    def _load(self, pickled: bytes) -> Any:
        unpickler = _Unpickler(BytesIO(pickled))
        unpickler.shared = self._seen
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    shared: Mapping[int, Any]

    def persistent_load(self, pid: int) -> Any:
        return self.shared[pid]


def _parts(value: Any) -> tuple[Any, ...]:
    """What an immutable wrapper holds."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return tuple(value)
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind in (BuiltinMethodType, MethodWrapperType):
        return (value.__self__,)
    if kind is partial:
        return value.func, *value.args, *value.keywords.values()
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    return (value.func,) if kind is cached_property else ()


def _names_in(code: CodeType) -> Iterator[str]:
    """The names that a function mentions, also in quotes, as for `import_module`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _same(now: Any, saved: Any) -> bool:
    return len(now) == len(saved) and all(map(is_, now, saved))


def _restore_dict(value: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if not (_same(value, saved) and _same(value.values(), saved.values())):
        value.clear()
        value.update(saved)


def _restore_sequence(value: Any, saved: list[Any]) -> None:
    if not _same(value, saved):
        value.clear()
        value.extend(saved)


def _restore_set(value: set[Any], saved: set[Any]) -> None:
    if value != saved:
        value.clear()
        value.update(saved)


def _restore_names(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    """Restores a module's globals without emptying them, since other threads may be using them."""
    for name in namespace.keys() - saved.keys():
        del namespace[name]
    namespace.update(saved)


def _restore_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name, _UNSET) is not value:
            setattr(kind, name, value)


def _attribute(holder: object, name: str) -> Any:
    with suppress(AttributeError, ValueError):  # an empty slot, or an empty cell
        return object.__getattribute__(holder, name)
    return _UNSET


def _restore_attribute(holder: object, name: str, saved: Any) -> None:
    if _attribute(holder, name) is saved:
        return
    if saved is _UNSET:
        object.__delattr__(holder, name)
    else:
        object.__setattr__(holder, name, saved)

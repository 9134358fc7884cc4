"""Replaces functions while a run advances, for the thread that runs it and no other."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

C = TypeVar("C")

_INSTALLING = threading.RLock()
_MISSING = object()


class _ThisThread(threading.local):
    context: Any = None


class Patches(Generic[C]):
    """Replacements that are installed together. Each gets a context before its own arguments.

    They are in place while any thread is inside `applied`. Other threads reach the originals.
    """

    def __init__(self) -> None:
        self._thread = _ThisThread()
        self._installers: list[Callable[[], AbstractContextManager[object]]] = []
        self._installed = ExitStack()
        self._users = 0
        _ALL.append(self)

    @property
    def context(self) -> C | None:
        context: C | None = self._thread.context
        return context

    def add(self, installer: Callable[[], AbstractContextManager[object]]) -> None:
        self._installers.append(installer)

    def attribute(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Replace a module's function, or a class's method or property."""

        def install() -> AbstractContextManager[None]:
            original = getattr(owner, name, None)
            if isinstance(original, property):
                return assigned(owner, name, property(self._either(original.fget, replacement)))
            return assigned(owner, name, self._either(original, replacement))

        self.add(install)

    def builtin(self, function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        """Replace a function that is written in C, even for code that already holds it."""
        self.add(_Redirect(function, partial(self._either, replacement=replacement)).installed)

    @contextmanager
    def applied(self, context: C) -> Iterator[None]:
        with _INSTALLING:
            if not self._users:
                for installer in self._installers:
                    self._installed.enter_context(installer())
            self._users += 1
        outer, self._thread.context = self._thread.context, context
        try:
            yield
        finally:
            self._thread.context = outer
            with _INSTALLING:
                self._users -= 1
                if not self._users:
                    self._installed.close()

    def _either(self, original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        thread = self._thread

        def either(*args: Any, **options: Any) -> Any:
            if thread.context is None:
                return original(*args, **options)
            return replacement(thread.context, *args, **options)

        return either


_ALL: list[Patches[Any]] = []


class unpatched:
    """Inside this, the thread has the real clocks, sockets and processes."""

    def __enter__(self) -> None:
        self._contexts = [(patches._thread, patches.context) for patches in _ALL]
        for thread, _ in self._contexts:
            thread.context = None

    def __exit__(self, *_exception: object) -> None:
        for thread, context in self._contexts:
            thread.context = context


@contextmanager
def assigned(owner: Any, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class _Redirect:
    """Makes a built-in function object call a Python function.

    CPython keeps a built-in's C function and that function's first argument in the object. They
    are pointed at `PyObject_Call` and our function, and are put back afterwards.
    """

    _WORD = ctypes.sizeof(ctypes.c_void_p)
    _TAKES_TUPLE_AND_DICT = 3  # METH_VARARGS | METH_KEYWORDS

    def __init__(self, function: Any, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        # The fields of PyCFunctionObject: m_ml, m_self, m_module, m_weakreflist and vectorcall.
        self._fields = (ctypes.c_void_p * 5).from_address(id(function) + object.__basicsize__)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        original = make(("PyCFunction_NewEx", ctypes.pythonapi))(*self._fields[:3])
        self._target = wrap(original)
        self._name = ctypes.create_string_buffer(function.__name__.encode())
        call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p).value
        self._definition = (ctypes.c_void_p * 4)(ctypes.addressof(self._name), call)
        flags = ctypes.c_int.from_address(ctypes.addressof(self._definition) + 2 * self._WORD)
        flags.value = self._TAKES_TUPLE_AND_DICT
        # The function object will refer to the target without counting that reference.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._target))

    @contextmanager
    def installed(self) -> Iterator[None]:
        fields = self._fields
        definition, argument, quick_entry = fields[0], fields[1], fields[4]
        # No thread can run between the assignments of one statement without a call in it.
        fields[0], fields[1], fields[4] = ctypes.addressof(self._definition), id(self._target), None
        try:
            yield
        finally:
            fields[0], fields[1], fields[4] = definition, argument, quick_entry


# The virtual time, as milliseconds since 1970.
EpochClock = Callable[[], float]


@cache
def wall_clock() -> Patches[EpochClock]:
    """`time.time`, `datetime.now` and their like."""
    import time_machine

    patches = Patches[EpochClock]()

    def time_ns() -> int:
        if (clock := patches.context) is None:
            return int(time_machine.escape_hatch.time.time_ns())
        # The extra microseconds keep int(time.time() * 1000) from rounding down a millisecond.
        return round(clock() * 1000) * 1000 + 2000

    @contextmanager
    def travelling() -> Iterator[None]:
        with time_machine.travel(time.time(), tick=False) as traveller:
            traveller.time_ns = time_ns  # type: ignore[method-assign]
            yield

    patches.add(travelling)
    return patches


def clock_at(epoch_ms: int) -> AbstractContextManager[None]:
    return wall_clock().applied(lambda: epoch_ms)

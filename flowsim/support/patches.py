"""Replaces functions while a run advances, for the thread that runs it and no other."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

C = TypeVar("C")

_INSTALLING = threading.RLock()
_MISSING = object()
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The context of each set of patches that is in force. The threads of one run share it.
        self.contexts: dict[Patches[Any], Any] = {}


this_thread = _ThisThread()


class Patches(Generic[C]):
    """Replacements that are installed together. Each gets a context before its own arguments.

    They are in place while any thread is inside `applied`. Other threads reach the originals.
    """

    def __init__(self) -> None:
        self._installers: list[Callable[[], AbstractContextManager[object]]] = []
        self._installed = ExitStack()
        self._users = 0

    @property
    def context(self) -> C | None:
        return this_thread.contexts.get(self)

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

    def around(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Like `attribute`, but the replacement gets the original after the context."""
        original = getattr(owner, name)

        def call(context: C, /, *args: Any, **options: Any) -> Any:
            return replacement(context, original, *args, **options)

        self.attribute(owner, name, call)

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
        contexts = this_thread.contexts
        outer, contexts[self] = contexts.get(self), context
        try:
            yield
        finally:
            contexts[self] = outer
            with _INSTALLING:
                self._users -= 1
                if not self._users:
                    self._installed.close()

    def _either(self, original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
        def either(*args: Any, **options: Any) -> Any:
            if (context := this_thread.contexts.get(self)) is None:
                return original(*args, **options)
            return replacement(context, *args, **options)

        return either


class unpatched:
    """Inside this, the thread has the real clocks, sockets and processes."""

    def __enter__(self) -> None:
        self._contexts, this_thread.contexts = this_thread.contexts, {}

    def __exit__(self, *_exception: object) -> None:
        this_thread.contexts = self._contexts


def _fields_of(builtin: Any) -> "ctypes.Array[ctypes.c_void_p]":
    """The fields of a PyCFunctionObject: m_ml, m_self, m_module, m_weakreflist and vectorcall."""
    return (ctypes.c_void_p * 5).from_address(id(builtin) + object.__basicsize__)


def _copy_of(builtin: Any) -> Any:
    """Another object for the same C function, which `Patches.builtin` leaves alone."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return make(("PyCFunction_NewEx", ctypes.pythonapi))(*_fields_of(builtin)[:3])


real_time: Callable[[], float] = _copy_of(time.monotonic)
real_sleep: Callable[[float], None] = _copy_of(time.sleep)


@contextmanager
def assigned(owner: Any, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a module or a class for the length of a block."""
    own = vars(owner).get(name, _MISSING)
    _assign(owner, name, value)
    try:
        yield
    finally:
        if own is _MISSING:
            delattr(owner, name)
        else:
            _assign(owner, name, own)


def _assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        # A class that is written in C refuses `setattr`, so this edits the dict behind `vars`.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


class _Redirect:
    """Makes a built-in function object call a Python function.

    CPython keeps a built-in's C function and that function's first argument in the object. They
    are pointed at `PyObject_Call` and our function, and are put back afterwards.
    """

    _WORD = ctypes.sizeof(ctypes.c_void_p)
    _TAKES_TUPLE_AND_DICT = 3  # METH_VARARGS | METH_KEYWORDS

    def __init__(self, function: Any, wrap: Callable[[Any], Callable[..., Any]]) -> None:
        self._fields = _fields_of(function)
        self._target = wrap(_copy_of(function))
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

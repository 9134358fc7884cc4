"""The user's functions in a study, with the state that they had when it began."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import cached_property, lru_cache
from threading import RLock
from types import ModuleType
from typing import Any

from flowsim.studies.isolation.modules import UserModules
from flowsim.studies.isolation.pickling import by_value, dumps
from flowsim.studies.isolation.saved_state import SavedState, Variable
from flowsim.support.errors import InputError

# Modules belong to the whole process, so runs on a cluster's threads take turns.
_ONE_RUN_AT_A_TIME = RLock()


class UserCode:
    """A study's functions, which may be called only inside `fresh()`.

    Pickling takes along the state that they can reach. `received` is that state, in the process
    that unpickles them.
    """

    def __init__(self, functions: Mapping[Any, Any], received: Sequence[Variable] = ()) -> None:
        self.functions = functions
        self._received = received
        self._modules = UserModules(functions.values())
        with _ONE_RUN_AT_A_TIME, self._with_received():
            self._saved = SavedState(functions.values(), self._modules) if functions else None

    @property
    def shared_objects(self) -> list[str]:
        """The classes of the objects that `fresh` cannot put back."""
        return list(self._saved.shared_objects) if self._saved else []

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """Undoes, at the end of the block, whatever the functions changed in it."""
        if self._saved is None:
            yield
            return
        with _ONE_RUN_AT_A_TIME, self._with_received(), self._saved.restored_after():
            yield

    def _with_received(self) -> ExitStack:
        """Give the modules that this process imported the values that they had in the sender."""
        stack = ExitStack()
        for holder, name, value in self._received:
            if name not in vars(holder):
                stack.callback(delattr, holder, name)
            else:
                stack.callback(setattr, holder, name, vars(holder)[name])
            setattr(holder, name, value)
        return stack

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        with by_value(self._modules.defining):
            try:
                return dumps((self.functions, list(self._imported_variables())))
            except Exception as error:
                raise InputError(
                    f"other processes need a copy of the functions and of what they use, but:"
                    f" {error}. Make that object inside the function, or use one process."
                ) from None

    def _imported_variables(self) -> Iterator[Variable]:
        """The variables of helper modules, which the receiver imports for itself.

        They are sent because they may have been changed here since the import.
        """
        for holder, name, value in self._saved.variables() if self._saved else ():
            home = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
            is_enum = isinstance(holder, type) and issubclass(holder, Enum)
            if (
                home not in ("__main__", *self._modules.defining)
                and not is_enum
                and _can_be_sent(value)
            ):
                yield holder, name, value


def _can_be_sent(value: object) -> bool:
    """False for a lock or a sentinel, say. The receiver keeps the one that its own import made."""
    try:
        dumps(value)
    except Exception:
        return False
    return type(value) is not object


@lru_cache(maxsize=1)
def _receive(pickled: bytes) -> UserCode:
    return UserCode(*pickle.loads(pickled))

"""Tells the user's own modules from libraries."""

import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

_LIBRARY_FOLDERS = (
    *map(sysconfig.get_path, ("stdlib", "platstdlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


class UserModules:
    """The user's modules: the packages that define `functions`, and all that are not installed."""

    def __init__(self, functions: Iterable[Any]) -> None:
        inner = (each.func if isinstance(each, partial) else each for each in functions)
        names = {getattr(each, "__module__", None) or "builtins" for each in inner}
        self.defining = sorted(name for name in names if not _is_never_the_users(name))
        self._packages = {"__main__", *(name.partition(".")[0] for name in self.defining)}

    def include(self, namespace: Mapping[str, Any]) -> bool:
        """Whether these are the globals of one of the user's modules."""
        name = str(namespace.get("__name__"))
        if (file := namespace.get("__file__")) and file.endswith((".so", ".pyd")):
            return False
        if name.partition(".")[0] in self._packages:
            return True
        place = file or next(iter(namespace.get("__path__", ())), "")
        return bool(place) and not place.startswith(_LIBRARY_FOLDERS) and not _is_flowsim(name)

    def include_name(self, name: str) -> bool:
        return self.include(getattr(sys.modules.get(name), "__dict__", {"__name__": name}))


def _is_flowsim(name: str) -> bool:
    return name.partition(".")[0] == "flowsim"


def _is_never_the_users(name: str) -> bool:
    return _is_flowsim(name) or name.partition(".")[0] in sys.stdlib_module_names

"""Keeps users' files from reaching real servers while the command imports them, before the run."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from flowsim.patching.allowed import AllowList
from flowsim.patching.connections import address_of
from flowsim.support.errors import InputError
from flowsim.support.frames import module_of, stack, users_place
from flowsim.support.patches import Patches


class _ImportRefused(SystemExit):
    """Stops the import. It is a SystemExit, since clients would catch other errors and retry."""


@contextmanager
def guarding_import(allow: Iterable[str]) -> Iterator[None]:
    try:
        with _patches().applied(AllowList(allow)):
            yield
    except _ImportRefused as refusal:
        raise InputError(str(refusal)) from None


def _refuse(what: str, remedy: str = "") -> NoReturn:
    raise _ImportRefused(
        f"your code uses {what}{users_place(stack())} while it is imported, before the run. Move"
        f' that into a function, or under `if __name__ == "__main__"`.{remedy}'
    )


def _connect(allowed: AllowList, connect: Any, sock: socket.socket, target: Any) -> Any:
    address = address_of(target)
    if any(module_of(frame).startswith(("redis.", "valkey.")) for frame in stack()):
        _refuse(f"a real Redis ({address})")
    if not allowed.entry_for(address):
        _refuse(f"the network ({address})", f" Or let it happen with --allow {address}.")
    return connect(sock, target)


@cache
def _patches() -> Patches[AllowList]:
    patches = Patches[AllowList]()
    for name in ("connect", "connect_ex"):
        patches.around(socket.socket, name, _connect)
    return patches

"""Real I/O from users' code. It is refused unless `allow` names it; then time stands still."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NoReturn

from flowsim.patching.allowed import SUBPROCESS, Allowed, AllowList, same_address
from flowsim.support.errors import InputError
from flowsim.support.frames import awaiting, is_users, module_of, stack, users_place
from flowsim.support.patches import unpatched

_SECONDS_FOR_A_REPLY = 120
# Waits that are for time or for other code, even inside a library that uses the network.
_NOT_A_REPLY = frozenset(["sleep", "Lock.acquire", "Semaphore.acquire", "Queue.get"])


# Moved to allowed.py.
__all__ = ["SUBPROCESS", "Allowed", "Outside", "same_address"]


class Outside:
    def __init__(
        self, allow: Sequence[str], used: dict[str, None], stop: Callable[[BaseException], NoReturn]
    ) -> None:
        self.allowed = AllowList(allow)
        self.allow = self.allowed.entries
        self.real_loop: asyncio.AbstractEventLoop | None = None
        # Set while waits are watched. It gets the moment and the kind of each call that blocks.
        self.on_blocking_call: Callable[[str, Any], None] | None = None
        self._used = used
        self._stop = stop
        self._libraries = {"asyncio.streams"}  # those that have been seen to use a socket

    def add(self, entry: str) -> None:
        """Allows one more address, such as a port that a test has just learnt."""
        try:
            self.allowed.add(entry)
        except ValueError as error:
            raise InputError(f"cannot allow {entry!r}: {error}.") from None

    def entry_used_for(self, address: str) -> str | None:
        """The entry of `allow` that lets this address be used, if any. The result will list it."""
        if (entry := self.allowed.entry_for(address)) is not None:
            self._used[entry] = None
        return entry

    def refuse(self, what: str, remedy: str) -> NoReturn:
        place = users_place(stack())
        self._stop(InputError(f"your code uses {what}{place}, outside virtual time. {remedy}"))

    def check(self, address: str) -> None:
        """Stop the run unless this address, as `same_address` spells it, is allowed."""
        entry = self.entry_used_for(address)
        if entry is None:
            self.refuse(
                "a subprocess" if address == SUBPROCESS else f"the network ({address})",
                f"Put a made-up answer in its place, or let it happen with allow=[{address!r}] or"
                f" --allow {address}.",
            )

    def check_socket_address(self, address: Any) -> None:
        if isinstance(address, tuple):
            host = address[0].decode() if isinstance(address[0], bytes) else address[0]
            self.check(same_address(host or "localhost", address[1]))
        elif address:  # the ends of a socket pair have no name, and lead nowhere
            self.check(address.decode() if isinstance(address, bytes) else str(address))
        self._note_libraries()

    def _note_libraries(self) -> None:
        """A task that later waits inside one of these is taken to be waiting for a reply."""
        for frame in stack():
            module = module_of(frame)
            if frame.f_code.co_qualname == "Timer.fire" and module.startswith("flowsim."):
                break  # the rest is whatever started the run
            if not is_users(frame) and not module.startswith(("asyncio.", "flowsim.")):
                self._libraries.add(module.partition(".")[0])

    def check_peer(self, connected: socket.socket) -> None:
        try:
            peer = connected.getpeername()
        except OSError:  # it is not connected, so the call will fail
            return
        self.check_socket_address(peer)

    def complete(
        self, start: Callable[[asyncio.AbstractEventLoop], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Run a coroutine on the real event loop. No other loop may count as running."""
        with unpatched():
            self.real_loop = self.real_loop or asyncio.SelectorEventLoop()
            return self.real_loop.run_until_complete(start(self.real_loop))

    def wait_for_replies(
        self, tasks: Iterable[asyncio.Task[Any]], has_news: Callable[[], bool]
    ) -> None:
        """Keep the clock still while any of these tasks is inside a call to the outside."""
        waiting = next(filter(self._is_in_a_call, tasks), None)

        async def wait(loop: asyncio.AbstractEventLoop) -> bool:
            deadline = loop.time() + _SECONDS_FOR_A_REPLY
            await asyncio.sleep(0)
            while waiting and not has_news() and loop.time() < deadline:
                await asyncio.sleep(0.0005)
            return waiting is None or has_news()

        if not self.complete(wait) and waiting:
            place = users_place(frame for _, frame in [*awaiting(waiting.get_coro())][::-1])
            raise InputError(
                f"a call to the outside{place} got no reply in {_SECONDS_FOR_A_REPLY} real seconds."
                " Check the server."
            )

    def close(self) -> None:
        if self.real_loop is not None:
            self.real_loop.close()

    def _is_in_a_call(self, task: asyncio.Task[Any]) -> bool:
        frames = [frame for _, frame in awaiting(task.get_coro())]
        if not any(map(is_users, frames)) or frames[-1].f_code.co_qualname in _NOT_A_REPLY:
            return False
        for frame in reversed(frames):
            module = module_of(frame)
            if module in self._libraries or module.partition(".")[0] in self._libraries:
                return True
            if not module.startswith("asyncio.") and (is_users(frame) or "flowsim" in module):
                break
        return False

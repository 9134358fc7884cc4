"""Decides which real addresses the processes of a Node command may reach."""

from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path

import psutil

from flowsim.hosts.world import Service, World
from flowsim.node.messages.kinds import Message
from flowsim.node.messages.network import MayReach, Place, Serving
from flowsim.patching.allowed import same_address, same_host
from flowsim.support.errors import InputError


class _RealServers(Service):
    """The real servers that the run's own launchers and programs have opened, with their pids."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.pids: dict[Place | None, int] = {}


class NetworkPolicy:
    """The one judge for every process of a command, whether or not it has joined the run."""

    def __init__(self, world: World, name: str, stop: Callable[[InputError], None]) -> None:
        self._outside = world.outside
        self._servers = world.service(_RealServers)
        self._name = name
        self._stop = stop

    def answer(self, question: Message) -> str | None:
        """Answer a process that stays outside the run."""
        if isinstance(question, Serving):
            self._servers.pids[question.place] = question.pid
        return self.judge(question) if isinstance(question, MayReach) else None

    def is_own_server(self, host: str, port: int | None) -> bool:
        pid = self._servers.pids.get(place_of(host, port))
        return pid is not None and psutil.pid_exists(pid)

    def allows(self, host: str, port: int | None) -> bool:
        if self.is_own_server(host, port):
            return True
        # A socket file that does not exist leads nowhere. tsx tries one, to look for its launcher.
        if port is None and Path(host).is_absolute() and not Path(host).exists():
            return True
        return self._outside.entry_used_for(same_address(host, port)) is not None

    def judge(self, asked: MayReach) -> str | None:
        """Return None if the address may be used. If not, stop the run and return the reason."""
        host, address = asked.host, written(asked.host, asked.port)
        if asked.use == "look-up":
            if needs_no_lookup(host) or self._outside.allowed.has_host(host):
                return None
            address = written(host, "PORT")
        elif asked.use == "connect" and self.allows(host, asked.port):
            return None
        if asked.outsider is None:
            return self.refuse_network(address)
        script = Path(asked.script).name
        if asked.use == "redis":
            return self.refuse(
                f"started {script} outside the run, and it was stopped from reaching Redis at"
                f" {address}. Start it with fork(), or give it a --node of its own."
            )
        if asked.outsider == "launcher":
            return self.refuse(
                f"is started by {script}, which needs the network ({address}). Install and build"
                f" the application first, or let it happen with --allow {address}."
            )
        return self.refuse_network(address, f"started {script}, which uses")

    def refuse_network(self, address: str, verb: str = "uses") -> str:
        return self.refuse(
            f"{verb} the network ({address}), outside virtual time. Put a made-up answer in its"
            f" place, or let it happen with --allow {address}."
        )

    def refuse(self, problem: str) -> str:
        """Stop the run. `problem` is a sentence that lacks only the command's name."""
        message = f"{self._name} {problem}"
        self.stop(InputError(message))
        return message

    def stop(self, error: InputError) -> None:
        self._stop(error)


def place_of(host: str, port: int | None) -> Place | None:
    """The port or path at which a server on this machine would answer, or None for another."""
    if port is None:
        return host
    return port if same_host(host) == "localhost" else None


def written(host: str, port: int | str | None) -> str:
    return host if port is None else f"{host}:{port}"


def needs_no_lookup(host: str) -> bool:
    try:
        return same_host(host) == "localhost" or bool(ip_address(host))
    except ValueError:
        return False

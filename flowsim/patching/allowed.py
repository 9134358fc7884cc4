"""The `allow` option: the real servers that users' code may reach, in Python and in Node."""

import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Annotated

from pydantic import AfterValidator

from flowsim.support.patches import unpatched

SUBPROCESS = "subprocess"
ANY_PORT = "*"

_HOST_NAME = re.compile(r"(?![\d.]+$)\w[\w.-]*")
_HIGHEST_PORT = 65535


def _as_ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def same_host(host: str) -> str:
    """Spells a host in one way. Every loopback address is "localhost", and IPv6 has brackets."""
    address = _as_ip(host)
    if address is None:
        return host.lower().removesuffix(".")
    if address.is_loopback or address.is_unspecified:
        return "localhost"
    return f"[{address}]" if address.version == 6 else str(address)


def same_address(host: str, port: int | str | None) -> str:
    """Spells an address in one way: HOST:PORT, or with no port, the path of a Unix socket."""
    return host if port is None else f"{same_host(host)}:{port}"


def parse_entry(entry: str) -> str:
    """Checks one entry of `allow`, and spells it as `same_address` does. HOST becomes HOST:*."""
    if entry == SUBPROCESS or entry.startswith("/"):
        return entry
    host, colon, port = entry.rpartition(":")
    if not colon or _as_ip(entry) is not None:
        host, port = entry, ANY_PORT
    is_host = _as_ip(host) is not None or _HOST_NAME.fullmatch(host)
    is_port = port == ANY_PORT or (port.isdecimal() and int(port) <= _HIGHEST_PORT)
    if not is_host or not is_port:
        raise ValueError(
            f"write HOST:PORT, HOST for any port, the path of a Unix socket, or {SUBPROCESS}"
        )
    return same_address(host, port if port == ANY_PORT else int(port))


Allowed = Annotated[str, AfterValidator(parse_entry)]


class AllowList:
    """The entries of `allow`. Its methods take addresses as `same_address` spells them."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(dict.fromkeys(map(parse_entry, entries)))
        self._looked_up: dict[str, set[str]] = {}

    def add(self, entry: str) -> None:
        """Allows one more. This raises ValueError if it is badly written."""
        if (entry := parse_entry(entry)) not in self.entries:
            self.entries.append(entry)

    def names(self, address: str) -> bool:
        """Whether this very address is an entry, and not merely a port of an allowed host."""
        return address in self.entries

    def has_host(self, host: str) -> bool:
        """Whether some port of this host is allowed, so that its name may be looked up."""
        return any(host_of == same_host(host) for _, host_of, _ in self._servers())

    def entry_for(self, address: str) -> str | None:
        """The entry that lets this address be used, if any does.

        An IP address is also allowed by a name that resolves to it, since clients look a name up
        and then connect to the answer.
        """
        if self.names(address):
            return address
        host, _, port = address.rpartition(":")
        if not host or address.startswith("/"):
            return None
        candidates = [(e, its_host) for e, its_host, its in self._servers() if its in (port, "*")]
        for entry, its_host in candidates:
            if its_host == host:
                return entry
        if host == "localhost" or _as_ip(host) is not None:
            return next((entry for entry, name in candidates if host in self._look_up(name)), None)
        return None

    def _servers(self) -> list[tuple[str, str, str]]:
        """Each entry that is a TCP or UDP address, with its host and its port."""
        parts = ((entry, *entry.rpartition(":")[::2]) for entry in self.entries)
        return [(entry, host, port) for entry, host, port in parts if host and entry[0] != "/"]

    def _look_up(self, name: str) -> set[str]:
        if name not in self._looked_up:
            found = self._looked_up[name] = set()
            if name != "localhost" and _as_ip(name) is None:
                with unpatched(), suppress(OSError, UnicodeError):
                    found.update(same_host(str(f[4][0])) for f in socket.getaddrinfo(name, None))
        return self._looked_up[name]

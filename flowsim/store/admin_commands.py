"""The commands about connections and the server itself, such as HELLO, CLIENT and CONFIG."""

from collections.abc import Callable

from flowsim.store.base import OK, RedisError, Reply, Status
from flowsim.store.blocking_reads import timeout_in_milliseconds
from flowsim.store.catalog import VERSION
from flowsim.store.client_commands import chosen_to_kill, client_list
from flowsim.store.keyspace import DATABASES, SYNTAX_ERROR, integer
from flowsim.store.server import Peer


def _as_map(peer: Peer, facts: Reply) -> Reply:
    return facts if peer.protocol == 3 else [part for pair in facts.items() for part in pair]


def _auth(peer: Peer, *_credentials: str) -> Reply:
    """Accepts any password, since the application's is meant for its real server."""
    return OK


def _hello(peer: Peer, *args: str) -> Reply:
    protocol = peer.protocol
    if args:
        protocol = integer(args[0], "ERR Protocol version is not an integer or out of range")
    if protocol not in (2, 3):
        raise RedisError("NOPROTO unsupported protocol version")
    options = args[1:]
    while options:
        length = {"AUTH": 3, "SETNAME": 2}.get(options[0].upper())
        if length is None or len(options) < length:
            raise RedisError(f"ERR Syntax error in HELLO option '{options[0]}'")
        if options[0].upper() == "SETNAME":
            _client_setname(peer, options[1])
        options = options[length:]
    peer.protocol = protocol
    facts = {"server": "redis", "version": VERSION, "proto": protocol, "id": peer.number}
    role = "master" if peer.replica_scripts is None else "replica"
    return _as_map(peer, facts | {"mode": "standalone", "role": role, "modules": []})


def _quit(peer: Peer, *_ignored: str) -> Reply:
    peer.close()
    return OK


def _reset(peer: Peer) -> Reply:
    peer.server.channels.leave(peer.deliver)
    peer.transaction, peer.is_doomed = None, False
    peer.name, peer.database, peer.protocol = "", 0, 2
    peer.server.notifier.unwatch(peer.watch_list)
    return Status("RESET")


def _select(peer: Peer, database: str) -> Reply:
    if not 0 <= integer(database) < DATABASES:
        raise RedisError("ERR DB index is out of range")
    peer.database = int(database)
    return OK


def _client_id(peer: Peer) -> Reply:
    return peer.number


def _client_getname(peer: Peer) -> Reply:
    return peer.name or None


def _client_setname(peer: Peer, name: str) -> Reply:
    if not all("!" <= character <= "~" for character in name):
        problem = "Client names cannot contain spaces, newlines or special characters."
        raise RedisError(f"ERR {problem}")
    peer.name = name
    return OK


def _client_no_evict(peer: Peer, switch: str) -> Reply:
    if switch.upper() not in ("ON", "OFF"):
        raise RedisError(SYNTAX_ERROR)
    peer.is_never_evicted = switch.upper() == "ON"
    return OK


def _client_info(peer: Peer) -> Reply:
    return client_list([peer.row()])


def _client_list(peer: Peer, *filters: str) -> Reply:
    return client_list(peer.server.rows(), filters)


def _client_kill(peer: Peer, *filters: str) -> Reply:
    is_by_address = len(filters) == 1  # the older form
    if is_by_address:
        filters = ("ADDR", filters[0], "SKIPME", "no")
    numbers = chosen_to_kill(peer.server.rows(), filters, peer.number)
    for other in [peer.server.peers[number] for number in numbers]:
        other.close()
        if other is not peer:
            other.on_kill()
    if is_by_address and not numbers:
        raise RedisError("ERR No such client")
    return OK if is_by_address else len(numbers)


def _client_unblock(peer: Peer, number: str, *how: str) -> Reply:
    reason = " ".join(how).upper()
    if reason not in ("", "TIMEOUT", "ERROR"):
        raise RedisError("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")
    other = peer.server.peers.get(integer(number))
    if other is None or other.blocked is None:
        return 0
    if reason == "ERROR":
        other.end_wait(RedisError("UNBLOCKED client unblocked via CLIENT UNBLOCK"))
    else:
        other.time_out()
    return 1


def _client_pause(peer: Peer, milliseconds: str, *what: str) -> Reply:
    mode = " ".join(what).upper()
    if mode not in ("", "ALL", "WRITE"):
        raise RedisError("ERR CLIENT PAUSE mode must be WRITE or ALL")
    peer.server.pause(timeout_in_milliseconds(milliseconds), mode != "WRITE")
    return OK


def _client_unpause(peer: Peer) -> Reply:
    peer.server.unpause()
    return OK


def _config_get(peer: Peer, *names: str) -> Reply:
    return _as_map(peer, peer.server.settings.get(names))


def _config_set(peer: Peer, *words: str) -> Reply:
    return peer.server.settings.set(words)


def _role(peer: Peer) -> Reply:
    if peer.replica_scripts is not None:
        return ["slave", "127.0.0.1", 6379, "connected", 0]  # the address is only shown
    return ["master", 0, []]


ADMIN_COMMANDS: dict[str, Callable[..., Reply]] = {
    "AUTH": _auth,
    "HELLO": _hello,
    "QUIT": _quit,
    "RESET": _reset,
    "SELECT": _select,
    "CLIENT|ID": _client_id,
    "CLIENT|GETNAME": _client_getname,
    "CLIENT|SETNAME": _client_setname,
    "CLIENT|NO-EVICT": _client_no_evict,
    "CLIENT|INFO": _client_info,
    "CLIENT|LIST": _client_list,
    "CLIENT|KILL": _client_kill,
    "CLIENT|UNBLOCK": _client_unblock,
    "CLIENT|PAUSE": _client_pause,
    "CLIENT|UNPAUSE": _client_unpause,
    "CONFIG|GET": _config_get,
    "CONFIG|SET": _config_set,
    "ROLE": _role,
}

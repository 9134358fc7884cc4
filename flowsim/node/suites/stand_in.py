"""The Redis of code that runs outside the test files, such as a suite's globalSetup.

That code starts containers and servers, so it keeps the real clock and the real network.
`js/suites/stand-in.cjs` leads its Redis clients here.
"""

import socket
from contextlib import suppress
from math import inf

from flowsim.hosts.world import World
from flowsim.store.base import Reply
from flowsim.store.blocking_reads import BlockingRead
from flowsim.store.memory import MemoryEngine
from flowsim.store.resp import encode_reply, parse_commands
from flowsim.store.server import Server
from flowsim.store.session import Session
from flowsim.timing.start import real_present


class StandInRedis:
    def __init__(self) -> None:
        self._server = Server(MemoryEngine())
        self._sessions: dict[socket.socket, Session] = {}
        self._unparsed: dict[socket.socket, str] = {}
        self._timeouts: dict[Session, int] = {}  # of blocking reads, in Unix milliseconds
        self._history: list[tuple[int, list[str]]] = []  # each command, with its session's number

    def knows(self, connection: socket.socket) -> bool:
        return connection in self._sessions

    def receive(self, connection: socket.socket, data: bytes) -> bool:
        """Run the commands in these bytes. Returns whether the connection stays open."""
        session = self._sessions.get(connection) or self._connect(connection)
        raw = self._unparsed.get(connection, "") + data.decode("latin-1")
        commands, self._unparsed[connection] = parse_commands(raw)
        self._history += [(session.number, list(words)) for words in commands]
        session.send(*commands)
        self._server.engine.log.clear()
        return not session.is_closed

    def disconnect(self, connection: socket.socket) -> None:
        if (session := self._sessions.pop(connection, None)) is not None:
            del self._unparsed[connection]
            session.close()

    def seconds_to_next_timeout(self) -> float:
        return max(min(self._timeouts.values(), default=inf) - real_present(), 0) / 1000

    def catch_up(self) -> None:
        """Move its clock to the real time."""
        now = real_present()
        self._server.engine.set_time(now)
        for session in [each for each, time in self._timeouts.items() if time <= now]:
            session.time_out()

    def copy_to(self, world: World) -> None:
        """Give a test file's Redis the data that is here, by running the same commands there."""
        if not any(data for data, _ in self._server.keyspace.databases.values()):
            return
        sessions: dict[int, Session] = {}
        for number, words in self._history:
            if number not in sessions:
                sessions[number] = Session(world.wires.server, lambda _reply: None)
            sessions[number].send(words)
            sessions[number].time_out()
            world.recorder.absorb_foreign(0, words[0], words[1:])
        for session in sessions.values():
            session.close()

    def _connect(self, connection: socket.socket) -> Session:
        def reply_with(reply: Reply) -> None:
            with suppress(ConnectionError):
                connection.sendall(encode_reply(reply, session.protocol).encode("latin-1"))

        def set_timeout(read: BlockingRead) -> None:
            if read.timeout:
                self._timeouts[session] = real_present() + read.timeout

        def clear_timeout() -> None:
            self._timeouts.pop(session, None)

        session = self._sessions[connection] = Session(self._server, reply_with)
        session.on_block, session.on_unblock = set_timeout, clear_timeout
        return session

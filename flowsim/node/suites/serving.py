"""Takes the connections of one test run: its test files, and Redis clients outside them."""

import gc
import os
import selectors
import signal
import socket
from contextlib import suppress

import psutil

from flowsim.node.suites.session import serve_test_file, warm_up
from flowsim.node.suites.stand_in import StandInRedis

_SECONDS_BETWEEN_LOOKS_AT_THE_RUNNER = 0.2
_CHUNK = 1 << 18


def serve(listener: socket.socket, runner: int) -> None:
    warm_up()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child needs waiting for
    redis, selector = StandInRedis(), selectors.PollSelector()
    selector.register(listener, selectors.EVENT_READ)
    sockets = {listener.fileno(): listener}

    def forget(connection: socket.socket) -> None:
        selector.unregister(connection)
        del sockets[connection.fileno()]
        redis.disconnect(connection)
        connection.close()

    while _is_running(runner):
        wait = min(redis.seconds_to_next_timeout(), _SECONDS_BETWEEN_LOOKS_AT_THE_RUNNER)
        ready = [sockets[key.fd] for key, _ in selector.select(wait)]
        redis.catch_up()
        for connection in ready:
            if connection is listener:
                accepted = listener.accept()[0]
                sockets[accepted.fileno()] = accepted
                selector.register(accepted, selectors.EVENT_READ)
            elif not (first := _peek(connection)):
                forget(connection)
            elif first == b"[" and not redis.knows(connection):  # a message, in JSON
                _fork_for_file(connection, list(sockets.values()), redis)
                forget(connection)
            elif not redis.receive(connection, connection.recv(_CHUNK)):
                forget(connection)


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _peek(connection: socket.socket) -> bytes:
    with suppress(ConnectionError):
        return connection.recv(1, socket.MSG_PEEK)
    return b""


def _fork_for_file(own: socket.socket, sockets: list[socket.socket], redis: StandInRedis) -> None:
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for other in sockets:
                if other is not own:
                    other.close()
            serve_test_file(own, redis.copy_to)
        finally:
            os._exit(0)

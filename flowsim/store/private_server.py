"""A redis-server of our own, which keeps nothing on disk."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from flowsim.support.errors import InputError
from flowsim.support.janitor import after_exit

_SECONDS_TO_START = 10


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def private_server(*options: str) -> Iterator[str]:
    """Start redis-server on a free loopback port, and give its URL."""
    program = shutil.which("redis-server")
    if program is None:
        raise InputError("there is no redis-server on PATH. Install Redis, or use another engine.")
    port, password = free_port(), secrets.token_hex(16)
    url = f"redis://:{password}@127.0.0.1:{port}"
    settings = ["bind 127.0.0.1", f"port {port}", f"requirepass {password}", 'save ""', *options]
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="flowsim-"))
        cleanup.callback(after_exit(shutil.rmtree, folder))
        # In a session of its own, so that Ctrl-C does not stop it while a run still needs it.
        server = subprocess.Popen(
            [program, "-"],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        cleanup.enter_context(server)
        cleanup.callback(after_exit(os.kill, server.pid, signal.SIGKILL))
        cleanup.callback(server.kill)
        # The settings go through standard input, where other users cannot see the password.
        assert server.stdin is not None
        server.stdin.write("\n".join([*settings, ""]))
        server.stdin.close()
        _wait_until_ready(server, url)
        yield url


def _wait_until_ready(server: "subprocess.Popen[str]", url: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    with redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0)) as client:
        while server.poll() is None and time.monotonic() < deadline:
            try:
                client.ping()
            except redis.ConnectionError:
                time.sleep(0.005)
            else:
                return
    raise InputError("redis-server did not start. Check that it runs, or use another engine.")

"""The server of one test run: `python -m flowsim.node.suites SOCKET RUNNER_PID`.

It imports flowsim once, and forks for each test file that connects. It ends with the runner.
"""

import fcntl
import gc
import os
import select
import signal
import socket
import sys
from pathlib import Path

import psutil

_SECONDS_BETWEEN_LOOKS_AT_THE_RUNNER = 0.2


def main(address: str, runner: int) -> None:
    lock = Path(f"{address}.lock")
    with lock.open("w") as locked, socket.socket(socket.AF_UNIX) as listener:
        try:
            fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # another of the runner's workers has started a server
        Path(address).unlink(missing_ok=True)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        try:
            _serve(listener, runner)
        finally:
            Path(address).unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def _serve(listener: socket.socket, runner: int) -> None:
    from flowsim.node.suites.session import serve_test_file, warm_up

    warm_up()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child needs waiting for
    while psutil.pid_exists(runner):
        if select.select([listener], [], [], _SECONDS_BETWEEN_LOOKS_AT_THE_RUNNER)[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    listener.close()
                    try:
                        serve_test_file(connection)
                    finally:
                        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""The server of one test run: `python -m flowsim.node.suites SOCKET RUNNER_PID`.

The command returns as soon as a server listens on the socket, whether this one or an earlier one.
The server imports flowsim once, and forks for each test file. It ends with the runner.
"""

import fcntl
import os
import socket
import sys
from pathlib import Path


def main(address: str, runner: int) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        if not _listen_unless_served(listener, address) or os.fork():
            return
        os.setsid()
        for descriptor in range(3):  # whoever started it waits for these to close
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        try:
            from flowsim.node.suites.serving import serve

            serve(listener, runner)
        finally:
            Path(address).unlink(missing_ok=True)


def _listen_unless_served(listener: socket.socket, address: str) -> bool:
    folder = os.open(Path(address).parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # several of a runner's workers may start at once
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address) == 0:
                return False
        Path(address).unlink(missing_ok=True)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        return True
    finally:
        os.close(folder)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

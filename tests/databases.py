"""Private database servers on loopback ports. Each context manager gives the port."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

# Debian keeps PostgreSQL's server programs, and MariaDB's, off an ordinary user's PATH.
_FOLDERS = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin")), "/usr/sbin"]
_CERTIFICATE = (
    "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -out server.crt -keyout server.key"
)


def program(name):
    return shutil.which(name, path=os.pathsep.join(_FOLDERS))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Home:
    """A server's folder. Its programs do not run as root, which PostgreSQL refuses."""

    def __init__(self, folder):
        self.folder = folder
        self._options = {"cwd": folder}
        if os.getuid() == 0:
            shutil.chown(folder, "nobody")
            self._options["user"] = "nobody"

    def call(self, name, arguments):
        words = [program(name), *arguments.split()]
        subprocess.run(words, check=True, capture_output=True, **self._options)

    @contextmanager
    def serving(self, name, arguments, ready):
        log = Path(self.folder, "output")
        words = [program(name), *arguments.split()]
        with (
            log.open("w") as output,
            subprocess.Popen(words, stdout=output, stderr=output, **self._options) as server,
        ):
            try:
                while ready not in log.read_text():
                    assert server.poll() is None, log.read_text()
                    time.sleep(0.05)
                yield
            finally:
                server.terminate()


@contextmanager
def _home():
    with tempfile.TemporaryDirectory() as folder:
        yield _Home(folder)


@contextmanager
def postgres():
    """It trusts the user `postgres`, and offers TLS with a self-signed certificate."""
    port = free_port()
    with _home() as home:
        home.call("initdb", "-N -A trust -U postgres -E UTF8 -D data")
        home.call("openssl", _CERTIFICATE)
        tls = "-c ssl=on -c ssl_cert_file=../server.crt -c ssl_key_file=../server.key"
        options = f"-D data -F -h 127.0.0.1 -p {port} -k {home.folder} {tls}"
        with home.serving("postgres", options, "ready to accept connections"):
            try:
                yield port
            finally:  # a plain SIGTERM would wait for every client to leave
                home.call("pg_ctl", "-D data -m immediate stop")


@contextmanager
def mysql():
    """It trusts any user, has the database `test`, and offers TLS."""
    port = free_port()
    with _home() as home:
        base = f"--no-defaults --datadir={home.folder}/data --innodb-log-file-size=8M"
        home.call("mariadb-install-db", base)
        home.call("openssl", _CERTIFICATE)
        tls = f"--ssl-cert={home.folder}/server.crt --ssl-key={home.folder}/server.key"
        address = f"--bind-address=127.0.0.1 --port={port} --socket={home.folder}/socket"
        options = f"{base} {address} {tls} --skip-grant-tables"
        with home.serving("mariadbd", options, "ready for connections"):
            yield port


@contextmanager
def mongodb():
    port = free_port()
    with _home() as home:
        options = f"--dbpath . --bind_ip 127.0.0.1 --port {port} --nounixsocket"
        with home.serving("mongod", options, "Waiting for connections"):
            yield port

"""The kinds of server that production runs on, and Node programs that fill them."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import redis

from flowsim.store.private_server import free_port, private_server

HERE = Path(__file__).parent
# The lines that docs/triage.md gives.
READER = "user reader on >hunter2 ~* +@read"
CLUSTER_READER = READER + " +cluster|slots +command"


def as_reader(url):
    return f"{url.partition('//')[0]}//reader:hunter2@{url.partition('@')[2]}"


@contextmanager
def valkey(folder):
    (folder / "redis-server").symlink_to(shutil.which("valkey-server"))
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, PATH=str(folder)):
            url = stack.enter_context(private_server(READER))
        yield url


@contextmanager
def cluster_with_tls(folder):
    """Two primaries. The URL names the certificate to trust, which is folder/cert.pem."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subprocess.run(
        [*request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    settings = [f"tls-cert-file {cert}", f"tls-key-file {key}", f"tls-ca-cert-file {cert}"]
    settings += ["tls-auth-clients no", "tls-cluster yes", "cluster-enabled yes", CLUSTER_READER]
    with ExitStack() as stack:
        nodes, ports = [], []
        for slots in ((0, 8191), (8192, 16383)):
            ports.append((free_port(), free_port()))
            own = ["tls-port {}\ncluster-port {}".format(*ports[-1])]
            url = stack.enter_context(private_server(*settings, *own))
            nodes.append(stack.enter_context(redis.Redis.from_url(url)))
            nodes[-1].execute_command("CONFIG", "SET", "requirepass", "shared")
            nodes[-1].execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[1])
        wait_for(lambda: all(b"state:ok" in n.execute_command("CLUSTER", "INFO") for n in nodes))
        yield f"rediss://:shared@127.0.0.1:{ports[0][0]}?ssl_ca_certs={cert}"


@contextmanager
def node(*arguments):
    """A Node program that has printed "ready"."""
    with subprocess.Popen(["node", *arguments], stdout=subprocess.PIPE, cwd=HERE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

"""Redis's faults, against Node BullMQ on real servers that are killed, promoted and filled."""

import json
import shlex
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis
from helpers import ROOT

import flowsim
from flowsim.store.private_server import private_server

pytestmark = pytest.mark.usefixtures("node_and_redis")

PASSWORD = "shared"
# The program's steps come every ten seconds of virtual time, and it saves at the first.
ACTIONS = {
    "restart": [{"at": "20s", "call": "restartRedis", "args": [1, "10s"]}],
    "failover": [{"at": "20s", "call": "failover", "args": ["10s", "10s"]}],
    "memory": [],
}


class Servers(ExitStack):
    """Real servers, one of which has the clients' address. A method is a step of a fault."""

    def __init__(self, fault):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.address = self.folder / "redis"
        self._first = self.enter_context(ExitStack())
        self.old, self.old_port = self._start("old", self._first)
        self._point_to("old")
        self.new = None
        if fault == "failover":
            self.new, self.new_port = self._start("new", self)
            self._replicate(self.new, self.old_port)

    def save(self):
        if self.new is None:
            self.old.save()
        else:
            self.old.set("barrier", 1)
            assert self.old.wait(1, 60_000) == 1
            self.new.replicaof("NO", "ONE")

    def kill(self):
        self._first.close()
        self._start("new", self)
        self._point_to("new")

    def promote(self):
        self._point_to("new")
        self._replicate(self.old, self.new_port)

    def drop(self):
        self.old.client_kill_filter(_type="normal")

    def _start(self, name, stack):
        options = f"dir {self.folder}", f"unixsocket {self.folder / name}", f"masterauth {PASSWORD}"
        url = stack.enter_context(private_server(*options, "repl-diskless-sync-delay 0"))
        client = stack.enter_context(redis.Redis.from_url(url, single_connection_client=True))
        client.config_set("requirepass", PASSWORD)
        return client, urlsplit(url).port

    def _point_to(self, name):
        (self.folder / "link").symlink_to(self.folder / name)
        (self.folder / "link").replace(self.address)

    def _replicate(self, replica, port):
        replica.replicaof("127.0.0.1", port)
        deadline = time.monotonic() + 60
        while replica.info("replication")["master_link_status"] != "up":
            assert time.monotonic() < deadline
            time.sleep(0.01)


def on_real_servers(command, servers):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*command, "real"], **pipes) as program:
        watchdog = threading.Timer(90, program.kill)
        watchdog.start()
        try:
            while not (line := program.stdout.readline()).startswith("{"):
                getattr(servers, line.strip())()
                program.stdin.write("\n")
        finally:
            watchdog.cancel()
            program.kill()
    return json.loads(line)


@pytest.mark.parametrize("fault", ACTIONS)
def test_node_bullmq_sees_what_it_sees_on_real_servers(fault, capsys):
    with Servers(fault) as servers:
        program = str(ROOT / "conformance" / "redis_faults.cjs")
        command = ["node", program, fault, str(servers.address), PASSWORD]
        real = on_real_servers(command, servers)
    scenario = {"actions": ACTIONS[fault], "until": "2m"}
    flowsim.run(scenario, node=shlex.join([*command, "virtual"]), progress=False)
    virtual = json.loads(capsys.readouterr().out)
    assert virtual.pop("fitted", 0) == pytest.approx(real.pop("fitted", 0), rel=0.2)
    assert virtual == real

"""Faults at a Node processor's requests to a real server, and inside BullMQ's sandbox."""

import shlex
import shutil
import socketserver
import subprocess
import threading
import time

import psutil
import pytest
from helpers import ROOT, job
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app

# Each sends a line to the provider, and gives its reply.
CLIENTS = {
    "fetch": """
        const ask = async (path) => (await fetch(`http://127.0.0.1:${PORT}/${path}`)).text();
        """,
    "http": """
        const ask = (path) => new Promise((resolve, reject) => {
          require('node:http').get(`http://127.0.0.1:${PORT}/${path}`, (response) => {
            response.on('data', (data) => resolve(String(data)));
          }).on('error', reject);
        });
        """,
    "socket": """
        const ask = (path) => new Promise((resolve, reject) => {
          const socket = require('node:net').connect(PORT, '127.0.0.1').on('error', reject);
          socket.on('data', (data) => resolve(String(data))).end(`RAW /${path}\\n`);
        });
        """,
}


class Provider(socketserver.ThreadingTCPServer):
    """Takes `/reset`, `/charge`, or `/charge-once` which is safe to repeat. Answers the count."""

    charges = 0

    def finish_request(self, request, _address):
        with request.makefile("rb") as lines:
            if not (words := lines.readline().split()):
                return
            while words[0] == b"GET" and lines.readline().strip():
                pass
        self.charges = {b"/reset": 0, b"/charge-once": 1}.get(words[1], self.charges + 1)
        head = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 1\r\n\r\n"
        request.sendall(head * (words[0] == b"GET") + b"%d" % self.charges)

    @property
    def address(self):
        return f"127.0.0.1:{self.server_address[1]}"

    def client(self, kind):
        return f"const PORT = {self.server_address[1]};{CLIENTS[kind]}"


@pytest.fixture
def provider():
    with Provider(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def with_fault(moment, call, *args):
    target = {"job": "t"} if call.endswith("Attempt") else {"workerOf": "t"}
    target = {} if call.endswith("Call") else target
    action = {"when": {"job": "t", "becomes": moment}, **target, "call": call, "args": list(args)}
    return {"flows": [job("t")], "actions": [action]}


@pytest.mark.parametrize(
    ("client", "fault", "charges", "said"),
    [
        ("fetch", ("after-wait", "crashAttempt"), 2, ["2"]),
        ("http", ("before-wait", "crashAttempt"), 1, ["1"]),
        ("http", ("after-wait", "crashAttempt"), 2, ["2"]),
        ("http", ("after-wait", "freezeAttempt", "2m"), 2, ["2", "1"]),
        ("http", ("after-wait", "failAttempt"), 1, ["ECONNRESET"]),
        ("http", ("before-wait", "failCall"), 0, ["ECONNRESET"]),
        ("socket", ("before-wait", "restart"), 1, ["1"]),
        ("socket", ("after-wait", "restart"), 2, ["2"]),
        ("socket", ("after-wait", "failAttempt"), 1, ["ECONNRESET"]),
    ],
)
def test_a_fault_hits_at_the_request_itself(project, provider, client, fault, charges, said):
    code = "new Worker('q', () => ask('charge').then(say, (e) => say(e.code)), { connection });"
    project.run(provider.client(client) + code, with_fault(*fault), allow=[provider.address])
    assert (provider.charges, [words[0] for words in project.said()]) == (charges, said)


def shop(project, provider, client, path):
    code = f"""
        ask('reset').then(() => {{
          new Worker('q', async () => {{
            const count = await ask('{path}');
            assert.ok(count === '1', 'charged twice');
          }}, {{ connection }});
          new Queue('q', {{ connection }}).add('t', {{}}, {{ attempts: 2 }});
        }});
        """
    return project.write("app.js", provider.client(client) + code)


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_a_double_charge_is_found_and_replays_and_its_twin_is_not_accused(
    project, provider, client
):
    script = shop(project, provider, client, "charge")
    search = f"explore {script} --allow {provider.address} --processes 1 --max-faults 1"
    found = CliRunner().invoke(app, f"{search} --vary failures --save found.yaml")
    assert found.exit_code == 1
    command = found.stdout.partition("To replay it: flowsim ")[2].splitlines()[0]
    replayed = CliRunner().invoke(app, shlex.split(command))
    assert (replayed.exit_code, provider.charges) == (1, 2)

    shop(project, provider, client, "charge-once")
    twin = CliRunner().invoke(app, f"{search} --vary failures --vary crashes --max-runs 7")
    assert twin.exit_code == 0
    assert "what app does outside its processors" in twin.stdout
    assert ("at a raw socket" in twin.stdout) == (client == "socket")


@pytest.mark.parametrize(
    ("module", "named"),
    [("./driver.node", "the native add-on driver.node"), ("node:sqlite", "node:sqlite")],
)
def test_a_search_beside_native_code_is_not_exhaustive(project, module, named):
    # A copy of the add-on that BullMQ installs stands for any other.
    add_on = next(ROOT.glob("node_modules/@msgpackr-extract/*/node.napi.glibc.node"))
    shutil.copy(add_on, "driver.node")
    probe = subprocess.run(["node", "-r", module, "-e", ""], capture_output=True, check=False)
    if probe.returncode:
        pytest.skip(f"needs a Node that can load {module}: put the newest one on PATH")
    code = f"require('{module}'); new Worker('q', () => 1, {{ connection }});"
    script = str(project.write("app.js", code))
    found = flowsim.explore({"flows": [job("t")]}, node=script, vary=["crashes"], max_runs=1)
    assert f"any effects of {named}" in found.coverage


def test_a_process_that_exits_on_losing_a_socket_is_neither_accused_nor_cleared(project, provider):
    client = provider.client("socket").replace(".on('error', reject)", "")
    code = "new Worker('q', () => ask('charge-once'), { connection });"
    found = flowsim.explore(
        {"flows": [job("t", attempts=2)]},
        node=project.write("app.js", client + code),
        allow=[provider.address],
        vary=["failures"],
        max_runs=3,
        processes=1,
    )
    assert not found
    assert "1 run in which the application ended before the fault had played out" in found.coverage


def sandboxed(project, body, threads="false"):
    project.write("processor.js", f"module.exports = async (job) => {{ {body} }};", bullmq=False)
    options = f"{{ connection, useWorkerThreads: {threads} }}"
    return f"new Worker('q', __dirname + '/processor.js', {options});"


@pytest.mark.parametrize(
    ("package", "threads", "fault", "said"),
    [
        ("bullmq", "false", ("restart",), ["began", "began", 1]),
        ("bullmq", "true", ("failAttempt",), ["began", "failed"]),
        ("bullmq4", "false", ("crashAttempt",), ["began", "began", 1]),
        ("bullmq5", "false", ("freezeAttempt", "3m"), ["began", "began", 1, 3]),
        ("bullmq", "false", ("freeze", "3m"), ["began", 3]),
    ],
)
def test_a_fault_hits_inside_a_sandbox(project, monkeypatch, package, threads, fault, said):
    """A number is the minute in which the processor got past its wait."""
    monkeypatch.setenv("BULLMQ", package)
    body = """
        say('began');
        await require('node:timers/promises').setTimeout(50).then(
          () => say(Math.round((Date.now() - START) / 60000)),
          () => say('failed'),
        );
        """
    project.run(sandboxed(project, body, threads), with_fault("after-wait", *fault))
    assert [words[0] for words in project.said()][: len(said)] == said


@pytest.mark.parametrize("calls_its_job", [False, True])
def test_a_search_says_if_a_sandbox_has_calls_that_it_cannot_see(project, calls_its_job):
    code = sandboxed(project, "await job.updateData({});" * calls_its_job)
    found = flowsim.explore({"flows": [job("t")]}, node=project.write("app.js", code), max_runs=1)
    assert ("sandboxed" in found.coverage) == calls_its_job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "lines"),
    [("node app.js", 1), ("node lib/node_modules/tool.js", 1), ("echo >> log; node app.js", 2)],
)
def test_a_process_that_is_started_ahead_does_nothing_before_its_run(project, command, lines):
    code = "require('fs').appendFileSync('log', '\\n'); new Worker('q', () => {}, { connection });"
    (project.folder / "lib/node_modules").mkdir(parents=True)
    for script in ("app.js", "lib/node_modules/tool.js"):
        project.write(script, code)
    log, children = project.folder / "log", psutil.Process().children()

    def check(_result):
        time.sleep(0.3)  # for the next run's process to act, if it could
        written = log.read_text()
        log.unlink()
        assert len(written) == lines

    scenario = {"flows": [job("t")]}
    limits = {"vary": ["durations"], "max_runs": 2, "processes": 1}
    flowsim.explore(scenario, check, node=command, **limits).expect()
    assert psutil.Process().children() == children

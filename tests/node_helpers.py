"""A small Node project for each test, which has this repository's npm packages."""

import json
import socket
import textwrap

import flowsim

# Each program starts with these lines. BULLMQ names the package to load.
PRELUDE = """\
const assert = require('node:assert');
const { setTimeout: sleep } = require('node:timers/promises');
const { FlowProducer, Queue, QueueEvents, Worker } = require(process.env.BULLMQ ?? 'bullmq');
const connection = { host: 'redis.invalid' };
"""
START = "2010-01-01"
SAY = """\
const START = Date.parse("2010-01-01");
const say = (...values) => console.log(`> ${JSON.stringify(values)}`);
"""


class Project:
    def __init__(self, folder, capsys):
        self.folder = folder
        self._capsys = capsys

    def write(self, name, code, *, bullmq=True):
        prelude = SAY + (PRELUDE if bullmq else "") if name.endswith((".js", ".cjs")) else ""
        (self.folder / name).write_text(prelude + textwrap.dedent(code), "utf-8")
        return name

    def run(self, code, scenario=None, *, bullmq=True, beside=(), **options):
        """Runs this code, after any scripts `beside` it. With a real server, the date is real."""
        node = [*beside, self.write("app.js", code, bullmq=bullmq)]
        if "allow" not in options:
            options.setdefault("start", START)
        return flowsim.run(scenario or {}, node=node, progress=False, **options)

    def said(self):
        """The arguments of each call of `say` since this was last asked."""
        lines = self._capsys.readouterr().out.splitlines()
        return [json.loads(line[2:]) for line in lines if line.startswith("> ")]


class Listener:
    """A real server that never answers, to show whether anything has reached it."""

    def __init__(self):
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.socket.setblocking(False)
        self.port = self.socket.getsockname()[1]
        self.options = f"{{ host: '127.0.0.1', port: {self.port} }}"

    def received(self):
        """What the first client wrote, or None if none has connected."""
        try:
            connection, _ = self.socket.accept()
        except BlockingIOError:
            return None
        with connection:
            return connection.recv(100)

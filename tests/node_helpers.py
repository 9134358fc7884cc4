"""A small Node project for each test, which has this repository's npm packages."""

import json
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
        prelude = SAY + PRELUDE * bullmq if name.endswith((".js", ".cjs")) else ""
        (self.folder / name).write_text(prelude + textwrap.dedent(code), "utf-8")
        return name

    def run(self, code, scenario=None, *, bullmq=True, **options):
        node = self.write("app.js", code, bullmq=bullmq)
        return flowsim.run(scenario or {}, node=node, progress=False, **{"start": START, **options})

    def said(self):
        """The arguments of each call of `say` since this was last asked."""
        lines = self._capsys.readouterr().out.splitlines()
        return [json.loads(line[2:]) for line in lines if line.startswith("> ")]

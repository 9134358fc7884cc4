"""What a search of JavaScript costs: inside a test, and with the command.

FLOWSIM_OTHER_COMMAND may name the `flowsim` of another release, whose search is then timed too.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from tests.databases import postgres

ROOT = Path(__file__).parent.parent
PROGRAM = Path(__file__).with_name("searched.cjs")
COMMANDS = {
    "the command": Path(sys.executable).with_name("flowsim"),
    "the other command": os.environ.get("FLOWSIM_OTHER_COMMAND"),
}
IN_A_TEST = ["with no fault", "of a search of crashes", "of a default search"]
RUNS_OF_THE_COMMAND = 20


def timed(words, environment, folder=ROOT):
    """Returns the seconds that a command takes, and its output."""
    start = perf_counter()
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return perf_counter() - start, done.stdout


def runs_in_a_test(environment):
    _, output = timed(["node", "--import", ROOT / "npm/register.cjs", PROGRAM], environment)
    return json.loads(re.search(r"milliseconds: (.*)", output)[1])


def run_of_the_command(command, environment):
    """The milliseconds of a whole search, with its start and its checks, for each of its runs."""
    limits = ["--max-runs", str(RUNS_OF_THE_COMMAND), "--processes", "1"]
    seconds, output = timed([command, "explore", PROGRAM, *limits], environment)
    assert f"{RUNS_OF_THE_COMMAND} runs are too few" in output, output
    return seconds * 1000 / RUNS_OF_THE_COMMAND


def crashes_of_the_shop(environment):
    """The seconds of the whole vitest command, with only crashes tried on the mended shop."""
    with TemporaryDirectory() as folder, postgres() as port:
        Path(folder, "node_modules").symlink_to(ROOT / "node_modules")
        shop = Path(folder, "shop")
        shutil.copytree(ROOT / "examples/shop", shop, ignore=shutil.ignore_patterns("node_modules"))
        (shop / "node_modules").mkdir()
        (shop / "node_modules/bullmq-flowsim").symlink_to(ROOT)
        test = shop / "shop.test.ts"
        test.write_text(test.read_text().replace("explore({", "explore({ vary: ['crashes'],"))
        database = {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "postgres"}
        vitest = ["node", "../node_modules/vitest/vitest.mjs", "run", "-t", "mended"]
        return timed(vitest, environment | database, shop)[0]


def searches(repeats):
    yield "searching JavaScript", "time"
    # Redis is simulated. Its address is one of our own, where no real server can be.
    with socket.create_server(("127.0.0.1", 0)) as unused:
        redis = {"REDIS_HOST": "127.0.0.1", "REDIS_PORT": str(unused.getsockname()[1])}
        environment = os.environ | redis | {"FLOWSIM_PYTHON": sys.executable}
        rounds = [runs_in_a_test(environment) for _ in range(repeats)]
        for name, *times in zip(IN_A_TEST, *rounds, strict=True):
            yield f"three jobs in a test, a run {name}", f"{median(times):.0f} ms"
        for name, command in COMMANDS.items():
            if command:
                times = [run_of_the_command(command, environment) for _ in range(repeats)]
                yield f"three jobs with {name}, a run", f"{median(times):.0f} ms"
        seconds = median(crashes_of_the_shop(environment) for _ in range(repeats))
        yield "every single crash of examples/shop", f"{seconds:.1f} s"

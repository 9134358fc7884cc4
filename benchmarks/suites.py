"""What flowsim adds to the time of a Node test suite whose files run one after another.

Each file has one empty test. FLOWSIM_TEST_MODULES may name a node_modules folder with the built
package and the runners. Otherwise the source is timed.
"""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

ROOT = Path(__file__).parent.parent
INSTALLED = os.environ.get("FLOWSIM_TEST_MODULES")
MORE_FILES = 20
REGISTER = "--import bullmq-flowsim/register"
CONFIGS = {
    "vitest.config.mjs": "export default {};",
    "vitest.flowsim.mjs": "import f from 'bullmq-flowsim/vitest'; export default {plugins: [f()]};",
    "jest.config.js": "module.exports = {};",
    "jest.flowsim.js": "module.exports = require('bullmq-flowsim/jest').withFlowsim({});",
    "package.json": "{}",
}
VITEST = "../node_modules/vitest/vitest.mjs run --globals --no-file-parallelism"
JEST = "../node_modules/jest/bin/jest.js --runInBand --cacheDirectory=cache"
MOCHA = "../node_modules/mocha/bin/mocha.js *.test.js"
NODE_TEST = "--test --test-concurrency=1"
# The arguments of Node without flowsim and with it, and how a file gets `it`.
RUNNERS = {
    "vitest": (VITEST, f"{VITEST} -c vitest.flowsim.mjs", "it"),
    "jest": (JEST, f"{JEST} -c jest.flowsim.js", "it"),
    "node:test": (NODE_TEST, f"{REGISTER} {NODE_TEST}", "require('node:test').it"),
    "mocha": (MOCHA, f"{REGISTER} {MOCHA}", "it"),
}


def seconds(project, arguments):
    environment = os.environ | {"FLOWSIM_PYTHON": sys.executable}
    start = perf_counter()
    command = ["node", *arguments.split()]
    subprocess.run(command, cwd=project, env=environment, check=True, capture_output=True)
    return perf_counter() - start


def added_seconds(runner, files, repeats):
    plain, simulated, it = RUNNERS[runner]
    with TemporaryDirectory() as folder:
        Path(folder, "node_modules").symlink_to(INSTALLED or ROOT / "node_modules")
        project = Path(folder, "project")
        (project / "node_modules").mkdir(parents=True)
        if not INSTALLED:
            (project / "node_modules/bullmq-flowsim").symlink_to(ROOT)
        tests = {f"{number}.test.js": f"{it}('passes', () => {{}});" for number in range(files)}
        for name, text in (CONFIGS | tests).items():
            (project / name).write_text(text)
        pairs = [(seconds(project, plain), seconds(project, simulated)) for _ in range(repeats + 1)]
    return median(after - before for before, after in pairs[1:])  # the first fills the caches


def suites(repeats):
    yield "runner", "added to the start", "added to each further file"
    for runner in RUNNERS:
        one, many = (added_seconds(runner, files, repeats) for files in (1, 1 + MORE_FILES))
        yield runner, f"{one:.2f} s", f"{(many - one) / MORE_FILES * 1000:.0f} ms"

// Builds the engine when npm packs this package, or installs it from a git URL.
const { spawnSync } = require('node:child_process');
const path = require('node:path');

const ROOT = path.resolve(__dirname, '../..');
const PYTHONS = [
  ...['3', '3.14', '3.13', '3.12', '3.11'].map((version) => [`python${version}`]),
  ['uv', 'run', '--no-project', '--managed-python', 'python'],
];

/** npm runs `prepare` for a git URL, and also for a plain `npm install` in a clone. */
function isWanted() {
  const { npm_lifecycle_event: event, npm_command: command, INIT_CWD: from = ROOT } = process.env;
  if (event !== 'prepare') return true;
  const isInsideAnotherPackage = !`${from}/`.startsWith(`${ROOT}/`);
  const isTemporaryClone = /\/git-clone[^/]*$/.test(ROOT);
  return isInsideAnotherPackage && isTemporaryClone && command !== 'pack';
}

/** @param {string[]} python @param {string[]} args @param {import('node:child_process').StdioOptions} stdio */
function succeeds([program, ...words], args, stdio) {
  return spawnSync(program, [...words, ...args], { stdio }).status === 0;
}

function build() {
  if (process.platform === 'win32') return 'flowsim runs on Linux and macOS. On Windows, use WSL.';
  const check = ['-c', 'import sys; sys.exit(sys.version_info < (3, 11))'];
  const python = PYTHONS.find((each) => succeeds(each, check, 'ignore'));
  if (!python) return 'Building flowsim needs Python 3.11 or later, or uv, on the PATH.';
  const target = path.join(ROOT, 'engine', `${process.platform}-${process.arch}`);
  // npm prints the tarball's name on standard output, so the build must not.
  const isBuilt = succeeds(python, [path.join(__dirname, 'freeze.py'), target], ['ignore', 2, 2]);
  return isBuilt ? undefined : "flowsim's engine could not be built.";
}

const problem = isWanted() && build();
if (problem) {
  console.error(problem);
  process.exitCode = 1;
}

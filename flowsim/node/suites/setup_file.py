"""Writes the set-up file that `flowsim node-setup` names."""

import hashlib
import json
import os
import re
import sys
from pathlib import Path

from flowsim.node.commands import JAVASCRIPT, check_for_node
from flowsim.support.errors import InputError

# A test runner loads this through its own module system. The rest must be loaded by Node itself.
_TEXT = """\
// Written by `flowsim node-setup`. It is for vitest's setupFiles, or jest's setupFilesAfterEnv.
const main = require('node:vm').runInThisContext('process');
const modules = main.mainModule?.constructor ?? require('node:module');
modules.createRequire({0})({0})(globalThis, {1}, (name) => import(name));
"""
_RUNS_EARLIER_IN_JEST = r"\b(globalSetup|globalTeardown|setupFiles)\b"
_RUNS_EARLIER = {
    "vite*.config.*": r"\b(globalSetup)\b",
    "jest*.config.*": _RUNS_EARLIER_IN_JEST,
    "package.json": _RUNS_EARLIER_IN_JEST,
}


def uncovered_code(project: Path) -> list[str]:
    """A warning for each setting in a project's configuration that runs code without the file."""
    return [
        f"{file} has {setting}, which node-setup cannot cover, so that code can reach a real Redis."
        " The npm package bullmq-flowsim covers it."
        for name, pattern in _RUNS_EARLIER.items()
        for file in sorted(filter(Path.is_file, project.glob(name)))
        for setting in dict.fromkeys(re.findall(pattern, file.read_text("utf-8", "replace")))
    ]


def write_setup_file(seed: int, allow: list[str], start: str | None = None) -> Path:
    """Write the set-up file. It names this Python, so it cannot be a file of the package."""
    check_for_node()
    # The validators are slow to import, and a runner's configuration calls this on each run.
    if allow or start:
        from flowsim.patching.allowed import Allowed
        from flowsim.support.validation import validate
        from flowsim.timing.start import Start

        validate(list[Allowed], allow, "allow")
        validate(Start | None, start, "start")
    settings = {"python": sys.executable, "seed": seed, "allow": allow, "start": start}
    entry = JAVASCRIPT / "suites/runners/setup-file.cjs"
    text = _TEXT.format(json.dumps(str(entry)), json.dumps(settings))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowsim"
    path = cache / f"setup-{hashlib.sha256(text.encode()).hexdigest()[:12]}.cjs"
    try:
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(text, "utf-8")
            draft.replace(path)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Set XDG_CACHE_HOME to a folder of your own."
        ) from None
    return path

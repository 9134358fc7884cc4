"""Builds the engine of the npm package, flowsim with a Python of its own: `freeze.py FOLDER`.

FLOWSIM_WHEEL may name a wheel of flowsim for this Python. Otherwise one is built.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from launcher import LEFT_OUT

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        python = make_environment(work / "venv")
        places = ["--distpath", work / "dist", "--workpath", work / "build"]
        # -P keeps the source in the working directory from being frozen in place of the wheel.
        run(python, "-P", "-m", "PyInstaller", "--log-level=WARN", *places, HERE / "engine.spec")
        shutil.rmtree(target.parent, ignore_errors=True)
        shutil.copytree(work / "dist/flowsim", target)  # copies linked files, since npm drops links
    if sys.platform == "linux" and shutil.which("strip"):
        run("strip", "--strip-debug", *target.glob("_internal/**/*.so*"))
    run(target / "flowsim", "-m", "flowsim", "--version")


def make_environment(folder: Path) -> Path:
    """Installs flowsim and PyInstaller in a new virtual environment, and returns its Python."""
    python = folder / "bin/python"
    install: list[str | Path]
    if shutil.which("uv"):
        run("uv", "venv", "-q", "--python", sys.executable, folder)
        install = ["uv", "pip", "install", "-q", "--python", python]
        fresh = ["--refresh-package", "bullmq-flowsim"]
    else:
        run(sys.executable, "-m", "venv", folder)
        install, fresh = [python, "-m", "pip", "install", "-q", "--no-compile"], []
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    needed = [each for each in project["dependencies"] if re.split(r"\W", each)[0] not in LEFT_OUT]
    run(*install, *needed, "pyinstaller>=6.10,<7")
    # mypy is here for its licence, which covers the runtime inside the compiled modules.
    run(*install, "--no-deps", *fresh, os.environ.get("FLOWSIM_WHEEL") or ROOT, "mypy")
    return python


def run(*words: str | Path) -> None:
    if status := subprocess.run(words, check=False).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""The main script of the frozen engine. It takes the arguments that `python` would.

So whatever starts `sys.executable` works unchanged, such as joblib's workers.
"""

import os
import runpy
import sys
from pathlib import Path

LEFT_OUT = ("matplotlib", "numpy", "pandas")
_NEEDS_PYTHON = (
    "flowsim: this needs {}, which the npm package leaves out. Use the Python package, which has"
    " the same command: `uv tool install` or `pip install`, with flowsim's git URL or a clone."
)


def main() -> None:
    del vars(sys)["frozen"]  # or multiprocessing would pass arguments that Python does not take
    _restore_environment()
    words = sys.argv[1:]
    while words[0].startswith("-") and words[0] not in ("-c", "-m"):
        del words[: 2 if words[0] in ("-X", "-W") else 1]
    try:
        _run(words)
    except ModuleNotFoundError as error:
        print(_NEEDS_PYTHON.format(str(error.name).partition(".")[0]), file=sys.stderr)
        sys.exit(2)
    finally:
        if sys.stdout.closed:  # by joblib's resource tracker, and PyInstaller flushes it at exit
            sys.stdout = vars(sys)["__stdout__"] = sys.stderr


def _restore_environment() -> None:
    """Keeps the engine's own libraries from the programs that it starts, such as Node."""
    home = Path(sys.executable).resolve().parent
    folders = os.environ.pop("LD_LIBRARY_PATH", "").split(":")
    if others := [each for each in folders if each and Path(each).resolve().parent != home]:
        os.environ["LD_LIBRARY_PATH"] = ":".join(others)
    for name in [name for name in os.environ if name.startswith("_PYI_")]:
        del os.environ[name]
    os.environ.pop("LD_LIBRARY_PATH_ORIG", None)
    # The engine is built with this hash seed. Saying so keeps `flowsim` from restarting to set it.
    os.environ["PYTHONHASHSEED"] = "0"


def _run(words: list[str]) -> None:
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
        return
    if words[0] != "-m":  # the path of one of the engine's own modules
        file = Path(words[0]).relative_to(vars(sys)["_MEIPASS"])
        words = ["-m", ".".join(file.with_suffix("").parts), *words[1:]]
    sys.argv = words[1:]
    runpy.run_module(words[1], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()

"""Compiles the modules that every job passes through, with mypyc, when a wheel is built.

The source stays plain Python. Without a C compiler, in an editable install, or with
FLOWSIM_COMPILE=0, the wheel holds only that. FLOWSIM_COMPILE=1 makes a failure to compile an error.
"""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILED = [
    "client/adding.py",
    "client/codec.py",
    "client/connection.py",
    "client/ids.py",
    "client/javascript.py",
    "client/processing.py",
    "client/refusals.py",
    "client/tree_validation.py",
    "hosts/attempts.py",
    "hosts/command_notes.py",
    "hosts/idling.py",
    "hosts/model/attempt.py",
    "hosts/model/connected.py",
    "hosts/model/fetching.py",
    "hosts/model/locks.py",
    "hosts/model/marker.py",
    "hosts/model/stalls.py",
    "hosts/model/worker.py",
    "hosts/python/encoding.py",
    "hosts/wire.py",
    "patching/clocks.py",
    "record/imposed.py",
    "record/losses.py",
    "record/notes.py",
    "record/recorder.py",
    "record/traces.py",
    "scenario/behaviors.py",
    "simulation/snapshot.py",
    "store/catalog.py",
    "store/commands/floats.py",
    "store/commands/hashes.py",
    "store/commands/keys.py",
    "store/commands/lists.py",
    "store/commands/sets.py",
    "store/commands/sorted_sets.py",
    "store/commands/streams.py",
    "store/journal.py",
    "store/keyspace.py",
    "store/lua.py",
    "store/memory.py",
    "store/meter.py",
    "store/raw.py",
    "store/resp.py",
    "store/server.py",
    "store/session.py",
    "store/write_log.py",
    "timing/chance.py",
    "timing/clock.py",
    "timing/guard.py",
    "timing/triggers.py",
]


class Compile(BuildHookInterface):
    def initialize(self, version, build_data):
        wanted = os.environ.get("FLOWSIM_COMPILE")
        if version == "editable" or wanted == "0":
            return
        # pip hides a build's output, so this goes straight to the terminal, if there is one.
        with suppress(OSError), open("CON" if os.name == "nt" else "/dev/tty", "w") as terminal:
            print("Compiling flowsim. The install can take a minute.", file=terminal)
        self._folder = tempfile.TemporaryDirectory()  # lasts until the wheel has been written
        folder = Path(self._folder.name)
        shutil.copytree(Path(self.root, "flowsim"), folder / "flowsim")
        (folder / "flowsim/__init__.py").write_text("")  # or mypy would follow it to every module
        command = [sys.executable, "-P", __file__]
        if subprocess.run(command, cwd=folder, check=wanted == "1").returncode:
            self.app.display_warning("flowsim could not be compiled, and will run more slowly.")
            return
        for path in (folder / "flowsim").rglob("*"):
            if path.suffix in (".so", ".pyd"):
                build_data["force_include"][str(path)] = path.relative_to(folder).as_posix()
        build_data.update(infer_tag=True, pure_python=False)


def compile_in_place():
    """Compiles the copy of flowsim in the current folder, on every core."""
    from mypyc.build import mypycify
    from setuptools import setup
    from setuptools.command.build_ext import build_ext

    class BuildInParallel(build_ext):
        """setuptools compiles one extension's files in turn, and nearly all are in one."""

        def build_extensions(self):
            compile_in_turn = self.compiler.compile

            def compile_at_once(sources, **options):
                parts = pool.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for part in parts for path in part]

            self.compiler.compile = compile_at_once
            super().build_extensions()

    # The dependencies are not installed while building, so their types are unknown here.
    options = ["--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
    modules = mypycify(
        [*options, f"--cache-dir={os.devnull}", *(f"flowsim/{name}" for name in COMPILED)],
        opt_level="1",  # level 2 takes much longer to compile, and runs hardly any faster
        debug_level="0",
        multi_file=True,
        group_name="flowsim.compiled",
    )
    gc.freeze()  # collecting mypy's objects would take as long as it took to make them
    library = modules[0]  # the others only load it
    library.include_dirs.append("build/flowsim")  # where mypyc writes the shared headers
    if sys.platform == "linux":  # calls inside the library, and into Python, then skip a jump table
        library.extra_compile_args += ["-fvisibility=hidden", "-fno-plt"]
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(cores) as pool:
        setup(
            name="flowsim",
            packages=[],
            ext_modules=modules,
            cmdclass={"build_ext": BuildInParallel},
            script_args=["build_ext", "--inplace", f"--parallel={cores + 1}"],
        )


if __name__ == "__main__":
    compile_in_place()

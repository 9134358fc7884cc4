"""Compiles the modules that every job passes through, with mypyc, when a wheel is built.

The source stays plain Python. Without a C compiler, in an editable install, or with
FLOWSIM_COMPILE=0, the wheel holds only that. FLOWSIM_COMPILE=1 makes a failure to compile an error.
"""

import os
import shutil
import subprocess
import sys
import tempfile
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
    "store/commands/floats.py",
    "store/commands/hashes.py",
    "store/commands/keys.py",
    "store/commands/lists.py",
    "store/commands/sets.py",
    "store/commands/sorted_sets.py",
    "store/commands/streams.py",
    "store/keyspace.py",
    "store/lua.py",
    "store/memory.py",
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

# The dependencies are not installed while building, so their types are unknown here.
SETUP = """
import sys
from mypyc.build import mypycify
from setuptools import setup

options = ["--ignore-missing-imports", "--follow-imports=silent", "--no-site-packages"]
modules = mypycify(
    [*options, *sys.argv[1:]], opt_level="2", debug_level="0", group_name="flowsim.compiled"
)
if sys.platform == "linux":  # calls inside the library, and into Python, then skip a jump table
    for module in modules:
        module.extra_compile_args += ["-fvisibility=hidden", "-fno-plt"]
setup(name="flowsim", packages=[], ext_modules=modules, script_args=["build_ext", "--inplace"])
"""


class Compile(BuildHookInterface):
    def initialize(self, version, build_data):
        wanted = os.environ.get("FLOWSIM_COMPILE")
        if version == "editable" or wanted == "0":
            return
        self._folder = tempfile.TemporaryDirectory()  # lasts until the wheel has been written
        folder = Path(self._folder.name)
        shutil.copytree(Path(self.root, "flowsim"), folder / "flowsim")
        command = [sys.executable, "-c", SETUP, *(f"flowsim/{name}" for name in COMPILED)]
        if subprocess.run(command, cwd=folder, check=wanted == "1").returncode:
            self.app.display_warning("flowsim could not be compiled, and will run more slowly.")
            return
        for path in (folder / "flowsim").rglob("*"):
            if path.suffix in (".so", ".pyd"):
                build_data["force_include"][str(path)] = path.relative_to(folder).as_posix()
        build_data.update(infer_tag=True, pure_python=False)

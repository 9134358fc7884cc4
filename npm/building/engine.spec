# What PyInstaller puts in the engine. `freeze.py` runs it.
import ast
import sys
from importlib.util import find_spec
from pathlib import Path

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

sys.path.insert(0, SPECPATH)
from launcher import LEFT_OUT
from licences import write_licences

UNUSED = """
    _bz2 _curses _dbm _gdbm _lzma _sqlite3 _tkinter _uuid readline tkinter
    IPython hypothesis mypy pytest _pytest setuptools pkg_resources pygments rich
    lupa.lua52 lupa.lua53 lupa.lua54 lupa.lua55 lupa.luajit20
""".split()
WITH_METADATA = ("bullmq-flowsim", "bullmq", "fakeredis", "redis")
# Node itself needs these, so every machine has them.
FROM_THE_SYSTEM = ("libgcc_s.", "libstdc++.")


def flowsim_modules():
    """Every module of flowsim, and what each imports. PyInstaller cannot read compiled ones."""
    package = Path(find_spec("flowsim").origin).parent
    names = set()
    for file in [*package.rglob("*.py"), *package.rglob("*.so")]:
        parts = file.relative_to(package.parent).parts
        names.add(".".join([*parts[:-1], file.name.partition(".")[0]]).removesuffix(".__init__"))
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
    tops = {name.partition(".")[0] for name in names} - {*LEFT_OUT, *UNUSED}
    installed = set(filter(find_spec, tops))
    return sorted(name for name in names if name.partition(".")[0] in installed)


analysis = Analysis(
    [str(Path(SPECPATH, "launcher.py"))],
    hiddenimports=[
        *flowsim_modules(),
        *collect_submodules("joblib.externals.loky"),
        "lupa.lua51",
        "lupa.luajit21",
    ],
    datas=[
        *collect_data_files("flowsim"),
        *collect_data_files("bullmq"),
        *collect_data_files("fakeredis"),
        *(each for name in WITH_METADATA for each in copy_metadata(name)),
    ],
    excludes=[*LEFT_OUT, *UNUSED],
)
binaries = [each for each in analysis.binaries if not each[0].startswith(FROM_THE_SYSTEM)]
# direct_url.json is left out, since it names the folder in which the package was built.
datas = [each for each in analysis.datas if not each[0].endswith("direct_url.json")]
options = [("hash_seed=0", None, "OPTION"), ("X utf8", None, "OPTION")]
program = EXE(PYZ(analysis.pure), analysis.scripts, options, exclude_binaries=True, name="flowsim")
COLLECT(program, binaries, datas, name="flowsim")
write_licences(Path(DISTPATH, "flowsim/licences"), [*analysis.pure, *binaries])

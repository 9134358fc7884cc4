"""Gathers the licences of what the engine bundles."""

import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

# PyInstaller's loader and mypyc's runtime are compiled in, so no module shows them.
_COMPILED_IN = ("pyinstaller", "mypy")
_LICENCE = re.compile(r"(?i)licen[cs]e|copying|notice")
_COMMON_LICENCE = re.compile(r"/usr/share/common-licenses/[\w.+-]*\w")


def write_licences(folder: Path, bundled: list[tuple[str, str, str]]) -> None:
    """`bundled` has PyInstaller's name, source and kind of each module and library."""
    folder.mkdir()
    owners = packages_distributions()
    tops = {re.split(r"[./]", name)[0] for name, _, _ in bundled}
    packages = {*_COMPILED_IN, *(owner for top in tops for owner in owners.get(top, []))}
    texts = {name: _of_package(name) for name in packages}
    texts["python"] = Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8")
    for name, source, kind in bundled:
        if kind == "BINARY" and "/" not in name and "python" not in name.lower():
            texts[name] = _of_library(source)
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text, "utf-8")


def _of_package(name: str) -> str:
    package = distribution(name)
    files = [
        file
        for file in package.files or []
        if file.parts[0].endswith(".dist-info") and _LICENCE.search("/".join(file.parts[1:]))
    ]
    texts = [file.read_text("utf-8") for file in files]
    # Some wheels name their licence only in their metadata.
    return "\n\n".join([f"{name} {package.version}", *(texts or [str(package.metadata)])])


def _of_library(path: str) -> str:
    """The licence of a library that Python links to, such as OpenSSL, from Debian's records."""
    if shutil.which("dpkg"):
        search = ["dpkg", "--search", f"*/{Path(path).name}"]
        package = subprocess.run(search, capture_output=True, text=True).stdout.partition(":")[0]
        if package and (file := Path("/usr/share/doc", package, "copyright")).exists():
            text = file.read_text("utf-8")
            cited = map(Path, sorted(set(_COMMON_LICENCE.findall(text))))
            return "\n\n".join(
                [text, *(each.read_text("utf-8") for each in cited if each.exists())]
            )
    print(f"Add the licence of {path} before you share this package.", file=sys.stderr)
    return f"{Path(path).name} came with Python: https://docs.python.org/3/license.html\n"

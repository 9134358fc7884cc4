"""Imports the user's functions that a command line names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from flowsim.support.errors import InputError


def import_processors(specs: list[str], allow: Sequence[str]) -> dict[str, Any]:
    processors = {}
    for spec in specs:
        queue, _, target = spec.partition("=")
        if not (queue and target) or queue in processors:
            raise InputError(f"--processor {spec}: write QUEUE=FILE.py:FUNCTION, once a queue.")
        processors[queue] = import_for_a_run(target, f"--processor {spec}", allow)
    return processors


def import_for_a_run(target: str, option: str, allow: Sequence[str]) -> Any:
    """Imports a processor or an application, whose file may reach only the allowed servers."""
    from flowsim.patching.allowed import Allowed
    from flowsim.patching.import_guard import guarding_import
    from flowsim.support.validation import validate

    with guarding_import(validate(list[Allowed], list(allow), "allow")):
        return import_function(target, option)


def import_function(target: str, option: str) -> Any:
    """Imports FILE.py:FUNCTION or MODULE:FUNCTION. `option` is quoted in errors."""
    from flowsim.support.validation import suggest

    source, _, name = target.rpartition(":")
    if not (source and name):
        raise InputError(f"{option}: name the function as FILE.py:FUNCTION or MODULE:FUNCTION.")
    folder, module_name = Path.cwd(), source
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise InputError(f"{option}: there is no file {source}. Check the path.")
        folder, module_name = Path(source).resolve().parent, Path(source).stem
    sys.path.insert(0, str(folder))  # as `python FILE` and `python -m MODULE` do
    try:
        module = import_module(module_name)
    except Exception as error:
        raise InputError(f"{option}: importing it raised {error!r}.") from None
    found = getattr(module, "__file__", None)
    if source.endswith(".py") and not (found and Path(found).samefile(source)):
        raise InputError(f"{option}: another module has that name. Rename the file.")
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{option}: no such function. {suggest(name, functions)}")
    return getattr(module, name)

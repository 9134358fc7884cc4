"""Prints how soon each planted bug is found. The Node programs need `npm install`."""

import argparse
from importlib import import_module
from pathlib import Path
from statistics import fmean

import flowsim
from benchmarks.bugs.random_faults import RandomSearch

HALVES = ["first_half", "second_half"]
COLUMNS = ["program", "found in run", "twin", "random times", "random points"]


def arguments_for(program, language, mended):
    if language == "python":
        return program(mended)
    script = Path(import_module(program.__module__).__file__).with_suffix(".cjs")
    version = "mended" if mended else "planted"
    return {"scenario": {}, "node": f"node '{script}' {program.__name__} {version}"}


def row(program, given):
    def search(mended, max_runs=None):
        arguments = arguments_for(program, given.language, mended)
        return flowsim.explore(**arguments, max_runs=max_runs, processes=1, progress=False)

    # A search goes on after a find, so a short one is tried first. Its order of runs is the same.
    found = search(False, 25) if given.language == "python" else None
    if not found or min(find.run for find in found.finds) > 18:  # later runs may be random ones
        found = search(False)
    twin = search(True, given.twin_runs)
    first = min((find.run for find in found.finds), default="missed")
    cleared = "ACCUSED" if twin else "BROKE OFF" if twin.errors else f"clear in {twin.runs:,}"
    cells = [program.__name__.replace("_", " "), str(first), cleared]
    rival = RandomSearch(**arguments_for(program, given.language, False)) if given.seeds else None
    for draw in (RandomSearch.at_random_times, RandomSearch.at_listed_points) if rival else ():
        runs = [rival.runs_to_find(draw, seed, given.give_up) for seed in range(given.seeds)]
        mean = fmean(run or given.give_up for run in runs)
        cells.append(f"{'over ' * (None in runs)}{mean:.1f}")
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bugs", description=__doc__)
    parser.add_argument("language", choices=["python", "node"])
    parser.add_argument("--halves", nargs="+", choices=HALVES, default=HALVES)
    parser.add_argument(
        "--twin-runs", type=int, help="the most for a twin; by default as in explore"
    )
    parser.add_argument("--seeds", type=int, default=20, help="for each kind of random search")
    parser.add_argument("--give-up", type=int, default=200, help="runs of one random search")
    parser.add_argument("--only", nargs="+", metavar="PROGRAM")
    given = parser.parse_args()
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    for half in given.halves:
        for program in import_module(f"benchmarks.bugs.{half}").PROGRAMS:
            if not given.only or program.__name__ in given.only:
                print("|", " | ".join(row(program, given)), "|", flush=True)

"""Runs scenarios on flowsim's own client and on the real one. Exits 1 if any differ."""

import argparse
import json
import sys

from conformance.generate import random_scenario
from conformance.oracle import ORDERS, differences, smallest
from flowsim.scenario.running import read_scenario


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="add N random ones")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first random one")
    parser.add_argument("--schedulers", action="store_true", help="give random ones schedulers")
    parser.add_argument("--shrink", action="store_true", help="print a small one that differs")
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.random)
    cases = {file: read_scenario(file) for file in args.files}
    cases |= {f"seed {seed}": random_scenario(seed, args.schedulers) for seed in seeds}
    differing = 0
    for name, scenario in cases.items():
        if found := differences(scenario, orders=ORDERS):
            differing += 1
            if args.shrink:
                scenario = smallest(scenario, lambda smaller: differences(smaller, orders=ORDERS))
                found = [json.dumps(scenario), *differences(scenario)]
            print(f"{name} differs", *found, sep="\n  ", flush=True)
    print(f"{len(cases) - differing} of {len(cases)} match.")
    return int(differing > 0)


sys.exit(main())

"""python -m conformance FILE...: exits 1 if flowsim and real BullMQ differ on any scenario."""

import argparse
import sys

from conformance.live import check


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--bullmq", help="give flowsim the scripts of this Node package")
    args = parser.parse_args()
    differing = 0
    for file in args.files:
        found = check(file, bullmq=args.bullmq)
        differing += bool(found)
        print(f"{file}: {'differs' if found else 'matches'}", *found, sep="\n  ", flush=True)
    return int(differing > 0)


sys.exit(main())

"""Prints tables in Markdown. Some need redis-server, PostgreSQL or `npm install`."""

import argparse

from benchmarks.against_node import against_node
from benchmarks.day import day
from benchmarks.features import features, start_up
from benchmarks.live import applications, node_application, on_a_live_redis
from benchmarks.real_services import real_services
from benchmarks.scaling import engines, sizes, small_runs
from benchmarks.searches import searches
from benchmarks.studies import studies
from benchmarks.suites import suites

TABLES = {
    "node": against_node,
    "sizes": sizes,
    "engines": engines,
    "small-runs": small_runs,
    "features": features,
    "start-up": start_up,
    "applications": applications,
    "node-application": node_application,
    "real-services": real_services,
    "suites": suites,
    "searches": searches,
    "day": day,
    "studies": studies,
    "live": on_a_live_redis,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--repeats", type=int, default=3, help="figures are medians of this many")
    arguments = parser.parse_args()
    for name in arguments.only:
        for number, row in enumerate(TABLES[name](arguments.repeats)):
            print("|", " | ".join(row), "|", flush=True)
            if not number:
                print("| --- " * len(row) + "|")
        print()

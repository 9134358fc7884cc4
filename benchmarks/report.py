"""Times the figures and the report for a day of 100,000 jobs: `python -m benchmarks.report`.

It needs the `test` extra and the browsers that the tests use.
"""

import io
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

from matplotlib import pyplot

import flowsim
from tests.results.browsers import START

REPEATS = 3  # the best is printed, since other work on the machine can only add time
FLOWS = 20_000

# Waits for the first rows, and then for the frame after each action to be drawn.
MEASURE = """
const done = arguments[0];
const find = (selector) => document.querySelector(selector);
const drawn = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
const set = (selector, value, event) => () => {
  find(selector).value = value;
  find(selector).dispatchEvent(new Event(event));
};
(async () => {
  do await drawn(); while (!find('.row'));
  const times = [performance.now()];
  const zoom = () => find('#zoom-in').click();
  for (const act of [zoom, set('#search', 'e', 'input'), set('#order', 'ran', 'change')]) {
    await new Promise((resolve) => setTimeout(resolve, 300));
    const start = performance.now();
    act();
    await drawn();
    times.push(performance.now() - start);
  }
  done(times);
})();
"""


def a_day():
    retried = {"attempts": 3, "backoff": "5s", "failParentOnFailure": True}
    children = [
        {"name": "reserve", "queueName": "stock", "count": 2, "opts": retried},
        {"name": "charge", "queueName": "payments", "chain": 2},
    ]
    arrivals = {"distribution": "exponential", "mean": 86_400_000 // FLOWS}
    order = {"name": "order", "queueName": "orders", "children": children}
    duration = {"distribution": "lognormal", "mean": "2s", "stddev": "1s"}
    return {
        "flows": [{**order, "count": FLOWS, "every": arrivals}],
        "workers": [{"queueName": queue, "count": 3} for queue in ("stock", "payments", "orders")],
        "behaviors": [
            {"match": {"name": "reserve"}, "duration": duration, "fail": "busy", "failRate": 0.08},
            {"duration": duration},
        ],
    }


def draw(method, result, **options):
    figure = getattr(result, method)(**options).figure
    figure.savefig(io.BytesIO())
    pyplot.close(figure)


def cpu_seconds(step, record):
    result = flowsim.Result(record)  # a new one, which has no indexes yet
    start = process_time()
    step(result)
    return process_time() - start


def main(browsers, folder):
    record, page = flowsim.run(a_day()).record, folder / "day.html"
    methods = "plot", "plot_gantt", "plot_tree", "plot_states", "plot_utilisation"
    steps = {f"{method}()": partial(draw, method) for method in methods} | {
        'plot_gantt("worker")': partial(draw, "plot_gantt", by="worker"),
        'plot(flow="slowest")': partial(draw, "plot", flow="slowest"),
        "report()": lambda result: result.report().save(page),
        "to_trace()": lambda result: result.to_trace(folder / "day.json", overwrite=True),
    }
    for name, step in steps.items():
        print(f"{name}: {min(cpu_seconds(step, record) for _ in range(REPEATS)):.1f} CPU s")
    print(f"The page has {page.stat().st_size / 1e6:.1f} MB.")
    for name in browsers:
        with START[name]() as driver:
            driver.set_window_size(1300, 1000)
            runs = []
            for _ in range(REPEATS):
                driver.get("about:blank")
                driver.get(page.as_uri())
                runs.append(driver.execute_async_script(MEASURE))
        times = zip(("open", "zoom", "search", "sort"), *runs, strict=True)
        print(f"{name}:", ", ".join(f"{what} {min(each):.0f} ms" for what, *each in times))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(sys.argv[1:] or START, Path(temporary))

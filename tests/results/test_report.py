"""The report, driven in each browser as a reader would drive it."""

import base64
import random
import re
import zlib

import pytest
from browsers import START
from helpers import job
from pages import Page
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

import flowsim

MARKUP = "</script><img src=x onerror=alert(1)>"
LONG = "a-very-long-name-" * 12
ERROR = f"{MARKUP} {'and so on ' * 60}the end"


def small_run():
    """`mail` fails twice and is retried by hand. `scan` is hit by a crash, and stalls."""
    children = [
        job("mail", queue="mail", attempts=2, backoff=1000),
        job("scan", queue="scans"),
        *(
            {"name": name, "queueName": "q"}
            for name in (MARKUP, "销售 🚀", LONG + "eu", LONG + "us")
        ),
    ]
    locks = {"lockDuration": 2000, "stalledInterval": 2000}
    return flowsim.run(
        {
            "flows": [job("top", *children), job("mail", queue="other")],
            "workers": [
                {"queueName": "q", "opts": {"concurrency": 4}},
                {"queueName": "mail", "name": "postman"},
                {"queueName": "scans", "name": "scanner", "opts": locks},
            ],
            "behaviors": [
                {"match": {"name": "mail"}, "duration": 1000, "fail": ERROR, "failAttempts": 2},
                {"duration": 1000},
            ],
            "actions": [
                {"at": 500, "worker": "scanner", "call": "crash"},
                {"at": 600, "worker": "scanner", "call": "restart"},
                {"at": 8000, "job": "mail", "queue": "mail", "call": "retry"},
            ],
        }
    )


def wide_run():
    """600 children. `part-417` is the slowest, and those that end in 00 are retried once."""
    parts = [job(f"part-{n}", attempts=2) for n in range(600)]
    behaviors = [
        {"match": {"name": "part-417"}, "duration": 900},
        {"match": {"name": "part-*00"}, "duration": 10, "fail": "Disk Full", "failAttempts": 1},
        {"match": {"name": "part-*9"}, "duration": 10, "fail": "timeout", "failAttempts": 1},
        {"duration": 10},
    ]
    flows = [job("whole", job("batch", *parts), queue="tops")]
    workers = [{"queueName": "q"}]
    return flowsim.run({"flows": flows, "workers": workers, "behaviors": behaviors})


@pytest.fixture(scope="module")
def small():
    return small_run()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small):
    folder, report = tmp_path_factory.mktemp("pages"), small.report(f"{MARKUP} $title")
    report.save(folder / "small.html")
    wide_run().report().save(folder / "wide.html")
    flowsim.Simulation().run().report().save(folder / "empty.html")
    # A notebook's cell, as narrow as a phone. A frame's `color-scheme` is what its page prefers.
    cell = f'<meta charset="utf-8"><div style="width:390px">{report._repr_html_()}</div>'
    (folder / "cell.html").write_text(
        f"{cell}<style>iframe {{ color-scheme: dark }}</style>", "utf-8"
    )
    return folder


@pytest.fixture(scope="module")
def browser(browser_name, folder):
    with START[browser_name]() as driver:
        driver.set_window_size(1300, 1000)
        yield Page(driver, browser_name, folder)


@pytest.fixture
def page(browser):
    yield browser
    assert browser.script("return errors") == []


def test_findings_lead_to_a_jobs_story_and_back(page):
    page.open("small")
    assert page.text("h1") == f"{MARKUP} $title"
    assert page.text("#verdict") == "Stuck at 10s"
    assert page.names() == [
        "top",
        "mail",
        "scan",
        MARKUP,
        "销售 🚀",
        LONG + "eu",
        LONG + "us",
        "mail",
    ]
    assert page.texts("img") == []

    page.click(".finding a", "scan")
    assert page.driver.current_url.endswith("#job=scans:scan")
    assert page.is_in_view("#details h3")
    story = page.text(".moment")
    assert re.match(
        r"0msAdded.\n0msAttempt 1 started on scanner.\n500msCrash of scanner.\n"
        r"600msRestart of scanner.\n.*Attempt 1 stalled.*\n.*Attempt 2 started on scanner.\n"
        r".*Attempt 2 completed after 1s.$",
        story,
    )
    page.click("#details dd a", "top")
    assert "Waited 9s for its children. The last was mail." in page.text("#details")
    page.driver.back()
    page.wait_for(lambda: page.text(".moment") == story)
    page.driver.back()
    page.wait_for(lambda: "Choose a job" in page.text("#details"))


def test_an_address_opens_a_job(page):
    page.open("small", "#job=mail:mail")
    assert page.texts(".moment") == [
        "0msAdded.",
        "0msAttempt 1 started on postman.",
        f"1sAttempt 1 failed after 1s, and the job will be retried:{ERROR}",
        "1sBacked off for 1s.",
        "2sAttempt 2 started on postman.",
        f"3sAttempt 2 failed after 1s:{ERROR}",
        "8sMoved to waiting by a call of retry().",
        "8sAttempt 3 started on postman.",
        "9sAttempt 3 completed after 1s.",
    ]
    for reference, selector, expected in [
        ("mail", "#found", "2 of 2 jobs that the link names"),
        ("other:mail", "#details", "in other while no worker was alive. No worker had taken it"),
        ("top", "#details h3", "top"),
        ("100%+销", "#details", "This run has no job 100%+销."),
    ]:
        page.script("location.hash = arguments[0]", f"job={reference}")
        page.wait_for(lambda s=selector, e=expected: e in page.text(s))


def test_every_job_of_a_wide_flow_can_be_reached(page):
    page.open("wide")
    assert page.names() == ["whole", "batch", "part-* ×65", "part-* ×535"]  # noqa: RUF001
    assert page.texts(".badge") == ["65 retried"]
    page.click(".twisty", "▼")
    assert (page.names(), page.texts(".badge")) == (["whole"], ["65 retried"])

    # From here on, with the keyboard alone.
    page.press(Keys.RIGHT, Keys.END, Keys.ENTER, Keys.END, Keys.ENTER)
    assert page.text("#details h3") == "part-598"
    assert len(page.names()) < 30
    page.press("/", "disk full")
    assert page.names() == [f"part-{n}00" for n in range(1, 6)]
    page.press(Keys.ENTER, Keys.DOWN, Keys.ENTER)
    assert page.text("#details h3") == "part-200"

    page.click("#clear")
    assert page.text('.row[aria-selected="true"] .line:first-child') == "part-200"
    page.click("#order option", "running")
    assert (page.names()[0], page.texts(".status")[0]) == ("part-417", "900ms active · completed")
    page.click("#state option", "retried")
    assert page.text("#found") == "65 of 602 jobs"
    page.click("#state option", "Any")
    page.click("#queue option", "tops")
    assert page.names() == ["whole"]

    page.script("location.hash = 'job=batch'")
    page.wait_for(lambda: page.text("#details h3") == "batch")
    for more in ("596 more", "396 more", "196 more"):
        page.click("#details dd button", more)
    assert len(page.texts("#details dd a")) == 1 + 600


def test_the_cursor_steps_through_every_event(page, small):
    page.open("small")
    page.find("#slider").send_keys(Keys.HOME)
    assert set(page.texts(".status")) == {"not added yet"}
    events = page.script("""
        return Array.from({ length: document.querySelector('#slider').max }, () => {
          document.querySelector('#next').click();
          return document.querySelector('#event').textContent.split(': ')[1];
        })""")
    states = [event.rpartition(" → ")[2] for event in events if " → " in event]
    assert states == list(small.timeline.to_state)
    acts = [event for event in events if " → " not in event]
    assert acts == ["Crash of scanner", "Restart of scanner", "mail.retry()"]

    with page.pointers("#overview", "mouse") as stroke:
        stroke(0, 0.15, 0.15)  # between 1s and 2s
    assert page.texts(".status")[:4] == ["waiting-children", "delayed", "active", "completed"]
    page.press(".")
    assert page.text("#event").startswith("2s, event")


def test_zoom_and_pan(page):
    page.open("small")
    page.press("w")
    assert page.span() == (0.25, 0.5)
    page.press("d")
    assert page.span() == (0.375, 0.5)
    page.press("0")
    assert page.span() == (0, 1)

    with page.pointers("#overview", "mouse") as stroke:
        stroke(0, 0.7, 0.85)
    assert page.span() == (0.7, 0.15)
    page.click("#in-span")
    assert page.names() == ["top", "mail", "mail"]
    with page.pointers("#axis", "mouse") as stroke:
        stroke(0, 0.5, 0.79)  # half of the bars' width
    assert page.span() == (0.625, 0.15)

    if page.name == "webkit":  # whose driver sends wheel events without the keys that are held
        return
    origin = ScrollOrigin.from_element(page.find("#axis"), 200, 0)
    wheel = ActionChains(page.driver).key_down(Keys.CONTROL).scroll_from_origin(origin, 0, 120)
    wheel.key_up(Keys.CONTROL).perform()
    page.wait_for(lambda: page.span().expected[1] > 0.2)


def test_fingers_pinch_and_pan(page):
    page.open("small")
    if page.name != "chromium":
        pytest.skip("only Chromium's driver moves several fingers at once")
    with page.pointers("#axis", "touch", 2) as stroke:
        stroke(0, 0.7, 0.7)
        stroke(1, 0.8, 0.9)
    assert page.span() == (0.25, 0.5)
    with page.pointers("#axis", "touch") as stroke:
        stroke(0, 0.79, 0.5)
    assert page.span() == (0.5, 0.5)


def test_in_a_notebook_as_narrow_as_a_phone(page):
    page.open("cell")
    page.script("document.querySelector('#timeline').scrollIntoView()")
    ActionChains(page.driver).move_to_element_with_offset(
        page.find(".row"), 0, 22
    ).click().perform()
    assert ("after event" in page.text("#event"), page.texts("#details h3")) == (True, [])
    page.click(".row .label", "eu")
    assert page.text("#details h3") == LONG + "eu"
    assert page.is_in_view("#details h3")
    page.click("#details dd a", "top")
    page.click("#details dd a", "mail")
    assert ERROR in page.text("#details")
    page.click("#details button", "Close")
    assert page.texts("#details h3") == []
    page.click(".row .label", "mail")

    too_wide, smallest_font, cut_ends = page.script("""
        const all = [...document.querySelectorAll('body *')];
        const right = (element) => element.getBoundingClientRect().right;
        const ends = [...document.querySelectorAll('.line > :nth-child(2), .badge')];
        return [
          all.filter((e) => right(e) > document.documentElement.clientWidth).map((e) => e.tagName),
          Math.min(...all.map((e) => parseFloat(getComputedStyle(e).fontSize))),
          ends.filter((e) => right(e) > right(e.parentNode) + 1).map((e) => e.textContent),
        ]""")
    assert (too_wide, cut_ends) == ([], [])
    assert smallest_font >= 12
    if page.name != "webkit":  # which does not pass a frame's colour scheme on
        assert (
            page.script("return getComputedStyle(document.body).backgroundColor")
            == "rgb(21, 24, 29)"
        )


def test_a_repaint_keeps_what_has_not_changed(page):
    """Or a link that is being clicked, or that has the focus, would vanish under the reader."""
    page.open("small")
    kept = page.script("""
        const before = [...document.querySelectorAll('.row, #event a')];
        dispatchEvent(new Event('resize'));
        return before.map((element) => element.isConnected)""")
    assert kept == [True] * 9


def test_an_empty_run(page):
    page.open("empty")
    page.press("w.,f")
    assert page.text("#found") == "0 jobs"


def show(page, scenario, fragment=""):
    result = flowsim.run(scenario, progress=False)
    result.report().save(page.folder / "shown.html")
    page.open("shown", fragment)
    return result


def one_queue(*flows, behaviors, actions=(), **opts):
    workers = [{"queueName": "q", "name": "w", "opts": opts}]
    lists = {"flows": flows, "workers": workers, "behaviors": behaviors, "actions": actions}
    return {key: list(value) for key, value in lists.items()}


def random_scenario(seed):
    """Jobs are retried, stall, wait for a dead worker, are removed, and have their ids reused."""
    chance = random.Random(seed)

    def node(name, *children):
        opts = {key: chance.random() < 0.5 for key in ("removeOnComplete", "removeOnFail")}
        opts |= {"attempts": chance.randint(1, 2), "priority": chance.choice([0, 0, 3])}
        return job(name, *children, queue=chance.choice("qr"), **opts)

    flows = [node(f"again-{n % 4}") for n in range(14)]
    for flow in flows:
        flow["opts"]["removeOnComplete"] = True
    flows += [node(f"top-{n}", node(f"left-{n}"), node(f"right-{n}")) for n in range(6)]
    locks = {"lockDuration": 400, "stalledInterval": 300}
    duration = {"distribution": "uniform", "min": 20, "max": 500}
    return {
        "seed": seed,
        "flows": [flow | {"at": chance.randrange(4000)} for flow in flows],
        "workers": [{"queueName": name, "name": name, "opts": locks} for name in "qr"],
        "behaviors": [{"duration": duration, "failRate": 0.3}],
        "actions": [
            {"at": 1000, "worker": "q", "call": "crash"},
            {"at": 2000, "worker": "q", "call": "restart"},
        ],
        "until": chance.choice([4200, 60_000]),
    }


@pytest.mark.parametrize("seed", range(4))
def test_counts_filters_and_orders_agree_with_the_tables(page, seed):
    if seed and page.name != "chromium":
        pytest.skip("the counting is the same in every browser, so the others take one seed")
    result = show(page, random_scenario(seed))
    jobs, timeline = (
        table.assign(key=table.queue_name.astype(str) + ":" + table.job_id)
        for table in (result.jobs, result.timeline)
    )
    assert (timeline.from_state.isna().sum() > len(jobs), "removed" in set(jobs.state)) == (1, 1)

    expected = {state: list(rows.key) for state, rows in jobs.groupby("state", observed=True)}
    last = timeline.groupby("key", sort=False).tail(1)
    if gone := set(last.query("from_state == 'failed' and to_state == 'removed'").key):
        expected["failed, then removed"] = [key for key in jobs.key if key in gone]
    buttons = page.texts("#summary .bar button")
    assert sorted(buttons) == sorted(f"{len(keys)} {state}" for state, keys in expected.items())
    for state, keys in expected.items():
        page.choose("#summary .bar button", f"{len(keys)} {state}")
        assert page.listed() == keys, state

    page.choose("#clear", "Clear")
    for order, column in ("ran", "run_time"), ("waited", "wait_time"):
        page.select("#order", order)
        ordered = jobs.sort_values(column, ascending=False, kind="stable")
        assert page.listed() == list(ordered.key)
    page.select("#queue", "r")
    assert page.listed() == list(ordered.key[ordered.queue_name == "r"])

    page.choose("#clear", "Clear")
    steps = int(page.find("#slider").get_attribute("max"))
    for step in steps // 3, 2 * steps // 3:
        page.select("#slider", step)
        acts = sum(row.position + n < step for n, row in enumerate(result.record.faults))
        states = timeline[: step - acts].groupby("key").to_state.last()
        for state in states.unique():
            page.select("#state", state)
            assert set(page.listed()) == set(states.index[states == state]), (step, state)

    is_open = ~timeline[["from_state", "to_state"]].isin(["completed", "failed", "removed"])
    change = is_open.to_state.astype(int) - (is_open.from_state & timeline.from_state.notna())
    unfinished = change.groupby(timeline.time).sum().cumsum()
    assert f"up to {unfinished.max()} at" in page.find("#overview canvas").accessible_name


def test_nothing_is_shown_before_it_happens(page):
    actions = [{"when": {"job": "flight", "becomes": "failed"}, "job": "trip", "call": "getState"}]
    behaviors = [{"duration": 200, "fail": "stalled"}]
    flow = job("trip", job("flight", attempts=2))
    show(page, one_queue(flow, behaviors=behaviors, actions=actions), "#job=flight")
    assert "lock" not in page.text("#details")  # its error only reads like a stall
    page.click(".twisty", "▼")
    seen = page.script("""
        const slider = document.querySelector('#slider');
        return Array.from({ length: slider.max }, (_, step) => {
          slider.value = step + 1;
          slider.dispatchEvent(new Event('input'));
          const badges = [...document.querySelectorAll('.badge')].map((each) => each.textContent);
          return [document.querySelector('#event').textContent.split(': ')[1], ...badges];
        })""")
    assert seen[2:] == [
        ["flight → active"],
        ["flight → waiting", "1 retried"],
        ["flight → active", "1 retried"],
        ["flight → failed", "1 failed", "1 retried"],
        ["trip.getState()", "1 failed", "1 retried"],
    ]


def test_a_start_that_only_fails_a_job_is_no_attempt(page):
    crashes = [{"at": at, "worker": "w", "call": "crash"} for at in (50, 1000)]
    restarts = [{"at": at, "worker": "w", "call": "restart"} for at in (60, 1010)]
    scenario = one_queue(
        job("video", job("encode", failParentOnFailure=True)),
        behaviors=[{"duration": 600}],
        actions=crashes + restarts,
        lockDuration=400,
        stalledInterval=300,
    )
    show(page, scenario, "#job=encode")
    story = page.text("#details")
    assert re.findall(r"Attempt (\d) stalled", story) == ["1", "2"]
    assert ("Attempt 3" in story, "Failed without running" in story) == (False, True)
    assert re.search(r"in all: 0ms running, \S+ lost to a stall", story)
    page.click("#details dd a", "video")
    assert "Attempt" not in page.text("#details")
    assert "Failed without running" in page.text("#details")


def test_a_burst_is_the_peak_and_a_wait_has_its_reason(page):
    flows = [job("order") | {"at": "7h"}, job("late", delay=7 * 3_600_000)]
    flows += [{"name": "send", "queueName": "mail", "count": 100, "at": "18h"}]
    actions = [{"at": "6h", "worker": "w", "call": "crash"}]
    actions += [{"at": "8h", "worker": "w", "call": "restart"}]
    actions += [
        {"at": at, "queue": "q", "call": c} for at, c in [("1h", "pause"), ("2h", "resume")]
    ]
    scenario = one_queue(*flows, behaviors=[{"duration": 100}], actions=actions)
    scenario["workers"].append({"queueName": "mail"})
    show(page, scenario | {"until": "1d"}, "#job=order")
    assert "Waited 1h in q while no worker was alive." in page.text("#details")
    assert "up to 100 at 18h" in page.find("#overview canvas").accessible_name
    assert page.texts("#acts details[open] div") == [
        "6h Crash of w",
        "1h Pause of queue q, until 2h",
    ]
    ActionChains(page.driver).move_to_element(page.find("#overview")).perform()
    assert "no unfinished job" in page.text("#readout")

    page.click("#peaks button", "99 jobs at 18h")
    assert page.text("#found") == "99 of 102 jobs at 18h"
    page.select("#queue", "q")
    assert page.text("#nothing") == "No job fits at 18h."
    assert "in q, up to 2 at 7h" in page.find("#overview canvas").accessible_name
    page.script("location.hash = 'job=late'")
    page.wait_for(lambda: "Was delayed for 7h." in page.text("#details"))
    assert "Waited 1h in q while no worker was alive" in page.text("#details")


def test_a_job_is_found_by_what_the_page_calls_it(page):
    hebrew = "שליחת חשבונית ללקוח החדש"
    flows = [{"name": name, "queueName": "q"} for name in ("encode", "encode", hebrew)]
    flows[0]["opts"] = {"jobId": "69dc2cb0-1111-4222-8333-444455556666"}
    show(page, one_queue(*flows, behaviors=[]), "#job=69dc2cb0")
    assert page.text("#details h3") == "encode"
    assert page.texts(".line [dir]")[2] == hebrew
    on_its_row = page.texts(".row .line")[0]
    for text in "'encode #69dc2cb0'", "#69dc2cb0", "q:69dc2cb0-1111", on_its_row:
        page.select("#search", text)
        assert page.listed() == ["q:" + flows[0]["opts"]["jobId"]], text
    page.click("#details button", "Copy link")
    page.wait_for(lambda: "Link copied" in page.text("#details") or page.texts("#details input"))


def test_links_keep_the_filters_and_back_restores_the_view(page):
    page.open("wide")
    page.select("#state", "retried")
    page.press("w", ",", ",")
    page.script("document.querySelector('#timeline').scrollTop = 800")
    page.wait_for(lambda: page.names()[0] != "part-9")
    before = page.text("#event"), page.span().expected, page.names(), page.text("#found")

    page.click("#event a")
    assert page.text("#found") == before[3]
    page.click("#details button", "Clear the filters")
    page.press("0", Keys.ESCAPE)
    assert "Choose a job" in page.text("#details")
    page.driver.back()
    page.wait_for(lambda: page.texts("#details h3"))
    page.driver.back()
    page.wait_for(lambda: not page.texts("#details h3"))
    assert (page.text("#event"), page.span().expected, page.names(), page.text("#found")) == before

    page.choose("#clear", "Clear")
    page.press("0")
    page.click("#in-span")
    page.script("document.querySelector('#timeline').scrollTop = 20000")
    page.wait_for(lambda: page.names()[0] != "whole")
    top = page.names()[0]
    page.press("w")
    assert page.names()[0] == top
    for key in Keys.TAB, Keys.ESCAPE:
        page.press("/", key)
        assert page.driver.switch_to.active_element.get_attribute("id") == "timeline"


def test_a_report_is_the_same_each_time_and_loads_nothing(small):
    html = small.report().html
    assert html == small_run().report().html
    assert "default-src 'none'" in html
    assert not re.search(r"https?:", html)


def unpacked_tables(html):
    return zlib.decompress(base64.b64decode(re.search(r'id="tables".*?>(.*?)<', html)[1])).decode()


def test_a_report_and_a_trace_hold_no_password(tmp_path):
    behaviors = [{"fail": "cannot reach redis://user:hunter2@cache:6379"}]
    result = flowsim.run(
        {"flows": [job("a")], "workers": [{"queueName": "q"}], "behaviors": behaviors}
    )
    result.to_trace(tmp_path / "trace.json")
    html = result.report().html
    for text in (html, unpacked_tables(html), (tmp_path / "trace.json").read_text()):
        assert "hunter2" not in text
        assert "redis://user:***@cache" in text


def test_a_report_holds_no_data_or_return_values():
    flow = {**job("parent", job("child")), "data": {"card": "secret-data"}}
    result = flowsim.run(
        {
            "flows": [flow],
            "workers": [{"queueName": "q"}],
            "actions": [{"at": 10, "job": "parent", "call": "getChildrenValues"}],
            "expect": {
                "jobs": {"child": {"returnValue": 1}},
                "calls": [{"call": "getChildrenValues", "result": 1}],
            },
        },
        processors={"q": lambda job: "secret-value"},
    )
    assert ["secret-value" in each for each in result.unmet_expectations] == [True, True]
    html = result.report().html
    tables = unpacked_tables(html)
    assert "'child' returned another value" in tables
    assert "secret" not in html + tables

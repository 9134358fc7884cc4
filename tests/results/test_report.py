"""The report, driven in each browser as a reader would drive it."""

import base64
import re
import zlib
from contextlib import contextmanager

import pytest
from browsers import START
from helpers import job
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.wait import WebDriverWait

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


class Page:
    def __init__(self, driver, name, folder):
        self.driver, self.name, self._folder = driver, name, folder
        self.script = driver.execute_script

    def open(self, name, fragment=""):
        self.driver.get("about:blank")
        self.driver.get((self._folder / f"{name}.html").as_uri() + fragment)
        if name == "cell":
            self.driver.switch_to.frame(0)
        self.wait_for(lambda: self.text("#event"))
        self.script("window.errors = []; onerror = (message) => errors.push(message)")

    def wait_for(self, condition):
        WebDriverWait(self.driver, 30, 0.02).until(lambda _: condition())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        code = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.script(code, selector)

    def text(self, selector):
        return "\n".join(self.texts(selector))

    def names(self):
        return [name.partition(" #")[0] for name in self.texts(".row .line:first-child")]

    def click(self, selector, text=""):
        place = next(n for n, each in enumerate(self.texts(selector)) if text in each)
        self.driver.find_elements("css selector", selector)[place].click()

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def box(self, selector):
        code = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
        return self.script(code, selector)

    def is_in_view(self, selector):
        return 0 <= self.box(selector)["top"] < self.script("return innerHeight") - 10

    def span(self):
        """The start and the length of what the timeline shows, as shares of the whole run."""
        whole, shown = self.box("#overview"), self.box("#window")
        width = whole["width"] - 16
        left = (shown["left"] - whole["left"] - 8) / width
        return pytest.approx((left, shown["width"] / width) if shown["width"] else (0, 1), abs=0.02)

    @contextmanager
    def pointers(self, selector, kind, count=1):
        """Pointers that are down, and a function that moves one to a share of the element."""
        self.script("document.querySelector(arguments[0]).scrollIntoView()", selector)
        actions, box = ActionBuilder(self.driver), self.box(selector)
        devices = [actions.add_pointer_input(kind, f"{kind}{n}") for n in range(count)]

        def stroke(number, start, end):
            device, y = devices[number], int(box["top"] + 10)
            xs = [int(box["left"] + share * box["width"]) for share in (start, end)]
            device.create_pointer_move(0, xs[0], y)
            device.create_pointer_down(button=0)
            device.create_pointer_move(0, xs[1], y)
            device.create_pointer_up(0)

        yield stroke
        actions.perform()
        actions.clear_actions()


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
        ("mail", "#found", "2 of 2 jobs with that id"),
        ("other:mail", "#details", "None had taken it when the run ended."),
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
    assert (page.names()[0], page.texts(".status")[0]) == ("part-417", "900ms · completed")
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
    page.click(".row .label", "eu")
    assert page.text("#details h3") == LONG + "eu"
    assert page.is_in_view("#details h3")
    page.click("#details dd a", "top")
    page.click("#details dd a", "mail")
    assert ERROR in page.text("#details")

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

"""Drives a report in a browser, as a reader would."""

from contextlib import contextmanager

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.support.wait import WebDriverWait


class Page:
    def __init__(self, driver, name, folder):
        self.driver, self.name, self.folder = driver, name, folder
        self.script = driver.execute_script

    def open(self, name, fragment=""):
        self.driver.get("about:blank")
        self.driver.get((self.folder / f"{name}.html").as_uri() + fragment)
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

    def choose(self, selector, text):
        """Clicks the element with exactly this text, without the driver's slow scrolling."""
        code = """[...document.querySelectorAll(arguments[0])]
            .find((element) => element.textContent === arguments[1]).click()"""
        self.script(code, selector, text)

    def select(self, selector, value):
        code = """const input = document.querySelector(arguments[0]);
            input.value = arguments[1];
            for (const kind of ['input', 'change']) input.dispatchEvent(new Event(kind))"""
        self.script(code, selector, value)

    def listed(self):
        """QUEUE:ID of every row, found by paging down the list."""
        return self.script("""
            const [timeline, found] = [document.querySelector('#timeline'), new Map()];
            for (let size = -1; size < found.size; ) {
              size = found.size;
              for (const row of document.querySelectorAll('.row')) {
                found.set(row.id, row.querySelector('.lines').title.split('\\n')[1]);
              }
              timeline.scrollTop += timeline.clientHeight / 2;
              timeline.dispatchEvent(new Event('scroll'));
            }
            return [...found.values()]""")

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

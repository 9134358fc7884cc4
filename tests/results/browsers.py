"""Starts the system's browsers through their WebDrivers, without a screen or the network."""

import os
import shutil
import subprocess
import warnings
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.webkitgtk.service import Service as WebKitService


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@contextmanager
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("fission.autostart", False)  # fewer processes to start
    options.set_preference("dom.ipc.processPrelaunch.enabled", False)
    service = webdriver.FirefoxService(shutil.which("geckodriver"))
    with webdriver.Firefox(options, service) as driver:
        yield driver


@contextmanager
def webkit():
    """WebKitGTK has no headless mode, so it gets an X server of its own."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x1100x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as screen:
        try:
            display = f":{int(screen.stdout.readline())}"
            settings = {"DISPLAY": display, "WEBKIT_DISABLE_COMPOSITING_MODE": "1"}
            service = WebKitService(shutil.which("WebKitWebDriver"), env=os.environ | settings)
            # Selenium's class for WebKit uses a part of Selenium that is deprecated.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                driver = webdriver.WebKitGTK(webdriver.WebKitGTKOptions(), service)
            with driver:
                yield driver
        finally:
            screen.terminate()


START = {"chromium": chromium, "firefox": firefox, "webkit": webkit}

"""Launches the installed Chromium or Firefox through Selenium, and opens pages in it."""

import contextlib
import os
import re
import shutil
from typing import NamedTuple

from selenium import webdriver

from support.browser_page import Page


class Screen(NamedTuple):
    width: int
    height: int
    pixel_ratio: int = 1
    has_touch: bool = False


LAPTOP = Screen(1366, 650)  # the viewport of a maximized window on a 1366×768 screen
HIGH_DPI = LAPTOP._replace(pixel_ratio=2)
PHONE = Screen(390, 700, pixel_ratio=2, has_touch=True)

_EXECUTABLE_NAMES = {
    "chromium": [("chromium", "google-chrome"), ("chromedriver",)],
    "firefox": [("firefox-esr", "firefox"), ("geckodriver",)],
}
# The drivers disable most background services. Without DNS, the others cannot connect either.
_CHROMIUM_ARGUMENTS = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
_FIREFOX_PREFERENCES = {
    "dom.ipc.processPrelaunch.enabled": False,  # saves CPU time
    "dom.w3c_touch_events.enabled": 1,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "security.fileuri.strict_origin_policy": True,  # as users have it; the driver turns it off
}


def find_executables(browser_name):
    """Returns the paths of the browser and of its driver. A missing one is None."""
    return [
        next(filter(None, map(shutil.which, names)), None)
        for names in _EXECUTABLE_NAMES[browser_name]
    ]


def launch_browser(browser_name):
    """Returns Selenium's driver, which is a context manager, for "chromium" or "firefox"."""
    browser_path, driver_path = find_executables(browser_name)
    if browser_name == "chromium":
        driver_class, options = webdriver.Chrome, webdriver.ChromeOptions()
        service = webdriver.ChromeService(driver_path)
        options.arguments.extend(_CHROMIUM_ARGUMENTS)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # Chromium has no sandbox for root
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    else:
        driver_class, options = webdriver.Firefox, webdriver.FirefoxOptions()
        service = webdriver.FirefoxService(driver_path)
        options.add_argument("--headless")
        options.preferences.update(_FIREFOX_PREFERENCES)
    options.binary_location, options.enable_bidi = browser_path, True
    driver = driver_class(options, service)
    driver.command_executor.client_config.websocket_interval = 0.005
    driver.errors, driver.first_handle = [], driver.current_window_handle
    driver.script.add_javascript_error_handler(lambda entry: driver.errors.append(entry.text))
    return driver


@contextlib.contextmanager
def visit_page(browser, url, missing="^$", screen=LAPTOP):
    """Yields a `Page` of `url` or a path, and then closes it and the tabs that it opened.

    Fails on an uncaught exception. In Chromium, it also fails on a console error, such as a failed
    request or a CSP violation, unless the message, which includes the URL, matches `missing`.
    """
    browser.errors.clear()
    page = Page(browser, screen)
    try:
        page.goto(url)
        yield page
    finally:
        for handle in set(browser.window_handles) - {browser.first_handle}:
            browser.switch_to.window(handle)
            browser.close()
        browser.switch_to.window(browser.first_handle)
        messages = (
            [item["message"] for item in browser.get_log("browser")] if page.is_chromium else []
        )
    errors = browser.errors + [text for text in messages if not re.search(missing, text)]
    assert not errors, errors

"""One tab of a browser, operated through WebDriver's pointer, keyboard and touch input.

A `target` is a CSS selector, an element from `find`, or (x, y) in the viewport.
"""

import base64
import functools
import io
import json
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.common.print_page_options import PrintOptions
from selenium.webdriver.remote.command import Command
from selenium.webdriver.support.select import Select

_TIMEOUT = 30  # seconds
_FIND_VISIBLE = """
    const elements = [...document.querySelectorAll(arguments[0])].filter(element =>
        element.checkVisibility() && element.textContent.includes(arguments[1] ?? ""));
"""
_PRESS, _RELEASE = {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}


class Page:
    def __init__(self, driver, screen):
        """Opens a new tab, whose `screen` is a `browser_session.Screen`."""
        driver.switch_to.new_window("tab")
        self._driver, self.handle, self._screen = driver, driver.current_window_handle, screen
        self.is_chromium = driver.name != "firefox"
        driver.active_page = self
        self.set_viewport(screen.width, screen.height)
        if screen.has_touch and self.is_chromium:
            options = {"enabled": True, "maxTouchPoints": 5}
            driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", options)

    @property
    def driver(self):
        """Selenium's driver, with this tab in the foreground."""
        if self._driver.active_page is not self:
            self._driver.switch_to.window(self.handle)
            self._driver.active_page = self
        return self._driver

    def open_tab(self, url):
        page = Page(self._driver, self._screen)
        page.goto(url)
        return page

    def goto(self, url):
        """`url` can be a path."""
        self.driver.get(url if isinstance(url, str) else url.as_uri())

    def set_viewport(self, width, height):
        self.driver.browsing_context.set_viewport(
            context=self.handle,
            viewport={"width": width, "height": height},
            device_pixel_ratio=self._screen.pixel_ratio,
        )

    def evaluate(self, expression):
        """Returns the JSON value of a JavaScript expression in the page's scope. It is awaited."""
        function = f"async () => JSON.stringify(await ({expression}) ?? null)"
        return json.loads(self.driver.script.execute(function, context_id=self.handle)["value"])

    def wait_until(self, condition):
        """Returns the first truthy value of `condition`, a callable or a JavaScript expression."""
        deadline = time.monotonic() + _TIMEOUT
        while not (value := condition() if callable(condition) else self.evaluate(condition)):
            assert time.monotonic() < deadline, f"Timed out waiting for {condition}"
            time.sleep(0.05)
        return value

    def wait_for_text(self, selector, pattern):
        """Waits until the text of a visible element matches a regular expression."""
        deadline = time.monotonic() + _TIMEOUT
        while not any(re.search(pattern, text) for text in self.get_texts(selector)):
            assert time.monotonic() < deadline, f"No {pattern!r} in {self.get_texts(selector)}"
            time.sleep(0.05)

    def wait_for_paint(self):
        self.evaluate("new Promise(f => requestAnimationFrame(() => requestAnimationFrame(f)))")

    def find_all(self, selector, text=None):
        """Returns the visible elements that match `selector` and contain `text`."""
        return self.driver.execute_script(f"{_FIND_VISIBLE} return elements", selector, text)

    def find(self, selector, text=None):
        """Waits for the first element of `find_all`."""
        return self.wait_until(functools.partial(self.find_all, selector, text))[0]

    def get_texts(self, selector):
        script = f"{_FIND_VISIBLE} return elements.map(element => element.innerText.trim())"
        return self.driver.execute_script(script, selector)

    def get_text(self, selector):
        return self.wait_until(lambda: self.get_texts(selector))[0]

    def is_visible(self, selector):
        return bool(self.get_texts(selector))

    def get_box(self, target):
        """Returns the left, top, right and bottom in the viewport."""
        script = "const b = arguments[0].getBoundingClientRect(); return b.toJSON()"
        box = self.driver.execute_script(script, self._resolve_element(target))
        return box["left"], box["top"], box["right"], box["bottom"]

    def click(self, target, text=None):
        if isinstance(target, tuple | list):
            self._perform_pointer_actions("mouse", [_create_move(target), _PRESS, _RELEASE])
        else:
            self._resolve_element(target, text).click()

    def hover(self, target):
        self._perform_pointer_actions("mouse", [_create_move(self._resolve_point(target))])

    def drag(self, *points):
        """Presses the mouse button at the first point, and releases it at the last."""
        self._perform_pointer_actions("mouse", _create_stroke(points))

    def scroll(self, target, delta_y):
        x, y = map(round, self._resolve_point(target))
        action = {"type": "scroll", "x": x, "y": y, "deltaX": 0, "deltaY": delta_y}
        self._perform_actions({"type": "wheel", "id": "wheel", "actions": [action]})

    def tap(self, target, text=None):
        self._perform_pointer_actions("touch", _create_stroke([self._resolve_point(target, text)]))

    def swipe(self, *points):
        """Moves one finger through `points`."""
        self._perform_pointer_actions("touch", _create_stroke(points))

    def pinch(self, center, start_distance, end_distance):
        """Moves two fingers horizontally. The distances between them are in CSS pixels."""
        offsets = np.linspace((start_distance / 2, 0), (end_distance / 2, 0), 4)
        paths = np.subtract(center, offsets), np.add(center, offsets)
        self._perform_pointer_actions("touch", *map(_create_stroke, paths))

    def press(self, *keys):
        """Presses `keys` together. Each is a character or a name in `Keys`, such as "ESCAPE"."""
        values = [getattr(Keys, key) if len(key) > 1 else key for key in keys]
        actions = [{"type": "keyDown", "value": value} for value in values]
        actions += [{"type": "keyUp", "value": value} for value in reversed(values)]
        self._perform_actions({"type": "key", "id": "keyboard", "actions": actions})

    def fill(self, target, text):
        """Replaces the text of an input by typing."""
        element = self._resolve_element(target)
        element.send_keys(Keys.CONTROL, "a")
        element.send_keys(Keys.DELETE, text)

    def select_option(self, target, label):
        Select(self._resolve_element(target)).select_by_visible_text(label)

    def capture_screen(self):
        """Returns the viewport's device pixels [h, w, 3]."""
        self.wait_for_paint()
        content = base64.b64decode(self.driver.browsing_context.capture_screenshot(self.handle))
        return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))

    def print_to_pdf(self):
        options = PrintOptions()
        options.set_page_size(PrintOptions.A4)
        return base64.b64decode(self.driver.print_page(options))

    def read_printed_text(self):
        return " ".join(self._convert_printout("pdftotext", "-", "-").decode().split())

    def capture_printed_page(self, resolution=60):
        """Returns the first page's pixels [h, w, 3]. `resolution` is in dots per inch."""
        content = self._convert_printout("pdftoppm", "-singlefile", "-r", str(resolution), "-")
        return np.asarray(Image.open(io.BytesIO(content)))

    def _convert_printout(self, *command):
        if not shutil.which(command[0]):
            pytest.skip(f"{command[0]} (poppler-utils) is not installed")
        pdf = self.print_to_pdf()
        return subprocess.run(command, input=pdf, capture_output=True, check=True).stdout

    def _resolve_element(self, target, text=None):
        return self.find(target, text) if isinstance(target, str) else target

    def _resolve_point(self, target, text=None):
        if isinstance(target, tuple | list):
            return target
        element = self._resolve_element(target, text)
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'nearest'})", element)
        left, top, right, bottom = self.get_box(element)
        return (left + right) / 2, (top + bottom) / 2

    def _perform_pointer_actions(self, pointer_type, *action_lists):
        source = {"type": "pointer", "parameters": {"pointerType": pointer_type}}
        self._perform_actions(
            *(
                source | {"id": f"{pointer_type}{index}", "actions": actions}
                for index, actions in enumerate(action_lists)
            )
        )

    def _perform_actions(self, *sources):
        self.driver.execute(Command.W3C_ACTIONS, {"actions": list(sources)})


def _create_move(point):
    return {"type": "pointerMove", "x": round(point[0]), "y": round(point[1]), "duration": 0}


def _create_stroke(points):
    """Rests before the release, so that a drag has no inertia."""
    first, *moves = map(_create_move, points)
    pause = {"type": "pause", "duration": 60}
    steps = [action for move in moves for action in (move, pause)]
    return [first, _PRESS, *steps, *steps[-2:], _RELEASE]

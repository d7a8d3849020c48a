"""Opens a report's page in headless Chromium."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]


@contextlib.contextmanager
def launch_chromium():
    path = next(filter(None, map(shutil.which, _EXECUTABLES)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


@contextlib.contextmanager
def open_page(browser, path):
    """Yields the page at `path`. Fails if it makes another request, or if a script raises or is blocked."""
    with browser.new_page(offline=True, viewport={"width": 1360, "height": 900}) as page:
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(path.as_uri())
        yield page
        assert requests == [path.as_uri()] and errors == []

"""Headless Chromium, for the tests of the page."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

OFFLINE = [
    "--disable-background-networking", "--disable-component-update", "--disable-gpu",
    "--disable-quic", "--disable-sync", "--no-first-run",
]  # fmt: skip
expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("Chromium is not installed.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@contextmanager
def watched_page(browser):
    """The test fails if the page logs an error, or asks for anything that is not its own."""
    # A window takes Chromium two seconds to open, so the tests of a browser share one.
    page, faults = browser.contexts[0].pages[0] if browser.contexts else browser.new_page(), []
    page.set_viewport_size({"width": 1400, "height": 900})
    own = "http://127.0.0.1:", "file:", "data:", "blob:"
    # A test may cut the connection.
    cut = "net::ERR_INTERNET_DISCONNECTED"
    page.set_default_timeout(60_000)
    listeners = {
        "pageerror": lambda x: faults.append(x),
        "console": lambda x: x.type != "error" or cut in x.text or faults.append(x.text),
        "request": lambda x: x.url.startswith(own) or faults.append(x.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.goto("about:blank")
        page.context.set_offline(False)
    assert faults == []


def tab(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.locator("nav [aria-current]")).to_have_text(name)


def rows(table):
    """The text of each cell of a table's body, once it has any."""
    lines = table.locator("tbody tr")
    expect(lines.first).to_be_visible()
    return lines.evaluate_all("(all) => all.map((row) => [...row.cells].map((x) => x.innerText))")


def amount(text):
    """The first figure in a text, in bytes or seconds."""
    number, unit = text.split()[:2]
    return float(number) * {"B": 1, "kB": 1e3, "MB": 1e6, "µs": 1e-6, "ms": 1e-3, "s": 1}[unit]

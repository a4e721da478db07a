"""Debian's Chromium, driven by Playwright, and signed in to a gateway's console."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, Page, sync_playwright

from hil.failure import require
from hil.harness import Gateway
from hil.programs import find

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    program = find("chromium")
    with sync_playwright() as driver, closing(driver.chromium.launch(executable_path=program, args=_FLAGS)) as browser:
        yield browser


def sign_in_link(gateway: Gateway, role: str = "admin") -> str:
    status, answer = gateway.request("/v1/session/links", {"role": role})
    require(status < 300, f"the gateway gave no link: {answer!r}")
    return str(json.loads(answer)["url"])


def sign_in(page: Page, link: str) -> None:
    """It ends on the overview, once that is live."""
    page.goto(link)
    page.locator(".pulse", has_text="Live").wait_for()
    page.locator(".verdict").wait_for()


@contextmanager
def open_console(gateway: Gateway) -> Iterator[Page]:
    """The overview, in a browser of its own."""
    with chromium() as browser:
        page = browser.new_page()
        sign_in(page, sign_in_link(gateway))
        yield page

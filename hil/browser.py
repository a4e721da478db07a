"""Debian's Chromium, driven by Playwright, and signed in to a gateway's console.

`python -m hil.browser FILE.png` takes a picture of the demo's console, once its fault shows.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, Page, sync_playwright

from hil.failure import require
from hil.harness import COMMAND, Gateway, wait_until
from hil.programs import find

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # Neither a page nor the browser itself can reach beyond this machine.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
# The demo's pump wears out once a minute.
_MS_UNTIL_THE_FAULT = 75_000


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


@contextmanager
def demo_link() -> Iterator[str]:
    """Runs `gateway demo`, and gives the link that it prints."""
    any_ports = os.environ | {"GATEWAY_MQTT__PORT": "0", "GATEWAY_HTTP__PORT": "0"}
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        demo = subprocess.Popen([*COMMAND, "demo"], env=any_ports, stdout=output, stderr=output)

        def printed() -> list[str]:
            require(demo.poll() is None, f"the demo ended:\n{log.read_text(errors='replace')}")
            return re.findall(r"Open the console: (\S+)\n", log.read_text(errors="replace"))

        try:
            yield wait_until(printed, "the demo's link", seconds=60)[0]
        finally:
            demo.terminate()
            demo.wait()


def wait_for_the_fault(page: Page) -> None:
    """On the overview of the demo."""
    page.get_by_role("heading", name="pump-2 has a critical alarm: worn.").wait_for(timeout=_MS_UNTIL_THE_FAULT)


def photograph(file: Path) -> None:
    with demo_link() as link, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 560})
        sign_in(page, link)
        wait_for_the_fault(page)
        page.locator(".ranking tr", has_text=re.compile(r"worn\s*(0\.98|0\.99|1\.0)")).wait_for()
        page.screenshot(path=file)


if __name__ == "__main__":
    photograph(Path(sys.argv[1]))

"""Someone who keeps a console open, and goes from page to page."""

from playwright.sync_api import Browser, Error

from hil.browser import sign_in, sign_in_link
from hil.failure import Failure, require
from hil.mesh.node import PATIENCE_SECONDS, Node


class Console:
    """The page is never reloaded, so it must find a restarted gateway by itself."""

    def __init__(self, browser: Browser, gateway: Node) -> None:
        self.gateway, self.pages_seen, self._page = gateway, 0, browser.new_page()
        self._errors: list[str] = []
        self._page.set_default_timeout(PATIENCE_SECONDS * 1e3)
        self._page.on("pageerror", lambda error: self._errors.append(error.message))
        sign_in(self._page, sign_in_link(gateway))

    def turn_page(self) -> None:
        self.pages_seen += 1
        links = self._page.locator("nav li a")
        links.nth(self.pages_seen % links.count()).click()

    def check(self) -> None:
        name = self.gateway.name
        try:
            self._page.locator(".pulse", has_text="Live").wait_for()
        except Error as error:
            raise Failure(f"the console of {name} is not live: {error.message}") from None
        require(not self._errors, f"the console of {name} threw {self._errors[:3]}")

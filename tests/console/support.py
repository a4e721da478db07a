"""A small plant, and what a user does on any page."""

import json
from urllib.parse import urlsplit

from playwright.sync_api import expect

from hil.browser import sign_in

PATIENCE_MS = 30_000
# The model's first version gives `x` as `y`.
PLANT = """
[streams.readings]
topic = "plant/{machine}/reading"
fields = { x = "float", note = "text" }

[tables.machines]
columns = "machine TEXT PRIMARY KEY, y REAL, note TEXT"

[models.m]
path = "m.bundle"

[pipelines.health]
sql = "SELECT machine, x, note FROM readings"
model = "m"
procedure = "REPLACE INTO machines VALUES (:machine, :y, :note)"
alarm = { name = "hot", key = "machine", when = "y > 100", clear = "y < 50", severity = "critical" }

[streams.orders]
fields = { item = "text" }
topic = "orders"

[pipelines.picking]
sql = "SELECT item FROM orders"
"""
MENU = ["Machines", "Alarms", "Rules", "Pipelines", "Rejects", "Models", "Tables", "SQL", "Audit", "Overview"]


class Tab:
    """Signed in. Its `faults` fail any test: a script's error, or a request to another host."""

    def __init__(self, browser, link, **options):
        page = self.page = browser.new_context(**options).new_page()
        page.set_default_timeout(PATIENCE_MS)
        self.faults, self._host = [], urlsplit(link).netloc
        page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))
        page.on("console", self._logged)
        page.on("request", lambda request: self._asked(request.url))
        page.on("websocket", lambda socket: self._asked(socket.url))
        sign_in(page, link)

    def _logged(self, message):
        # The browser logs each refusal and lost connection. The page shows those, and tests cause them.
        if message.type == "error" and not message.text.startswith(("Failed to load resource", "WebSocket connection")):
            self.faults.append(message.text)

    def _asked(self, url):
        if urlsplit(url.removeprefix("blob:")).netloc != self._host:
            self.faults.append(f"a request to {url}")


def report(gateway, machine, *values, **more):
    status, answers = gateway.post("readings", [{"machine": machine, "x": x, **more} for x in values])
    assert status == 200
    return answers


def read(gateway, path):
    return json.loads(gateway.request(path)[1])


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.locator("nav [aria-current]")).to_contain_text(name)
    wait_for_the_page(page)


def wait_for_the_page(page):
    page.locator("main:not(:has(.loading)) h1").wait_for()


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).click()


def toast(page):
    return page.locator("#toasts")


def cells(rows):
    return [[cell.strip() for cell in row.split("\t")] for row in rows.all_inner_texts()]


def run_query(page, text):
    page.get_by_label("Query").fill(text)
    button(page, "Run").click()

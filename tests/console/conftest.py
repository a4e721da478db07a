import pytest
from playwright.sync_api import expect

from hil.browser import chromium, sign_in_link
from hil.harness import Gateway
from tests.console.support import PATIENCE_MS, PLANT, Tab, go
from tests.lifecycle.support import launched

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test in this process can start an event loop."""
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    """Tests share it in any order, so each has machines of its own."""
    gateway = Gateway(tmp_path_factory.mktemp("plant"), PLANT)
    try:
        yield launched(gateway)
    finally:
        gateway.kill()
    assert "Traceback" not in gateway.log, gateway.log


@pytest.fixture(scope="module")
def shared_tab(browser, plant):
    return Tab(browser, sign_in_link(plant))


@pytest.fixture
def page(shared_tab):
    """The plant's overview, for an admin. Loading the console anew would take as long as most tests do."""
    yield shared_tab.page
    faults, shared_tab.faults = shared_tab.faults, []
    shared_tab.page.keyboard.press("Escape")
    shared_tab.page.mouse.move(0, 0)  # a list holds still under the pointer
    go(shared_tab.page, "Overview")
    assert faults == []


@pytest.fixture
def visit(browser):
    """Signs in afresh: to a gateway, or by a link."""
    tabs = []

    def open_tab(where, role="admin", **options):
        tabs.append(Tab(browser, where if isinstance(where, str) else sign_in_link(where, role), **options))
        return tabs[-1].page

    yield open_tab
    for tab in tabs:
        tab.page.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []

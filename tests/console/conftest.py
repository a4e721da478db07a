import pytest
from playwright.sync_api import expect

from hil.browser import chromium, sign_in, sign_in_link
from hil.harness import Gateway
from tests.console.support import PATIENCE_MS, PLANT, Watch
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


@pytest.fixture
def visit(browser):
    """Signs in to a gateway, or by a link. A script's error, or a request to another host, fails any test."""
    visits = []

    def open_page(where, role="admin", **options):
        link = where if isinstance(where, str) else sign_in_link(where, role)
        page = browser.new_context(**options).new_page()
        page.set_default_timeout(PATIENCE_MS)
        visits.append((page, Watch(page, link)))
        sign_in(page, link)
        return page

    yield open_page
    for page, _ in visits:
        page.context.close()
    assert [fault for _, watch in visits for fault in watch.faults] == []

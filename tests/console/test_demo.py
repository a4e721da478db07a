"""What a newcomer does with the link that `gateway demo` prints."""

import re

from playwright.sync_api import expect

from hil.browser import demo_link, wait_for_the_fault
from tests.console.support import button, go, toast


def test_the_fault_appears_is_acknowledged_and_its_rule_is_changed(visit):
    with demo_link() as link:
        page = visit(link)
        assert "signin" not in page.url
        expect(page.locator(".account")).to_contain_text("Role: admin")

        wait_for_the_fault(page)
        expect(page).to_have_title(re.compile(r"^\(1\) Overview"))
        expect(page.locator(".ranking tbody tr").first).to_contain_text(re.compile(r"pump-2\s*worn"))
        button(page, "Acknowledge: worn on pump-2").click()
        expect(page.locator(".verdict")).to_contain_text(", and acknowledged.")

        page.get_by_role("link", name="pump-2 · worn").click()
        expect(page.get_by_text(re.compile(r"Raised at .*, when risk was (0\.9|1)"))).to_be_visible()
        for chart in ("risk", "vibration", "temperature"):
            expect(page.get_by_role("img", name=f"Chart of {chart}", exact=True)).to_be_visible()
        reading = page.locator("figure", has_text="Flow").locator(".reading")
        expect(reading).not_to_have_text(reading.text_content())

        page.get_by_role("link", name="See the rule").click()
        raising = page.get_by_role("group", name="Conditions that raise it")
        expect(raising.get_by_label("Value")).to_have_value("0.9")
        raising.get_by_label("Value").fill("0.8")
        expect(page.locator(".summary")).to_have_text("Raised when risk is above 0.8. Cleared when risk is below 0.5.")
        button(page, "Preview").click()
        expect(page.get_by_text(re.compile(r"It would have raised \d alarms?, for 1 pump\."))).to_be_visible()
        expect(page.get_by_role("cell", name="pump-2").first).to_be_visible()
        button(page, "Apply").click()
        expect(toast(page)).to_have_text("Rule worn is in effect.")
        changed = page.get_by_role("listitem").filter(has_text="worn · when risk is above 0.8")
        expect(changed).to_contain_text("Changed in the console")

        go(page, "Audit")
        expect(page.locator(".entry .what > span").nth(0)).to_have_text("Rule set · worn")
        expect(page.locator(".entry .what > span").nth(1)).to_have_text("Alarms ack · worn")

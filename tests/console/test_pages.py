"""Each page, on one running plant."""

import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from hil.browser import sign_in_link
from hil.harness import wait_until
from tests.console.support import MENU, button, cells, confirm, go, read, report, run_query, toast, wait_for_the_page
from tests.lifecycle.support import bundle, push, times

HOSTILE = "<img src=x onerror=document.title=window.harmed=1>"
# What a page can try without being allowed to read the answer, and then with a token that it should not have.
FOREIGN_ATTEMPTS = """async ([gateway, token]) => {
  const pause = `${gateway}/v1/streams/orders/pause`;
  const headers = { Authorization: `Bearer ${token}` };
  const tried = (url, options) => fetch(url, options).then((answer) => answer.type, () => "blocked");
  const loaded = (node) => new Promise((end) => {
    node.onload = node.onopen = () => end("loaded");
    node.onerror = () => end("blocked");
  });
  const script = Object.assign(document.createElement("script"), { src: `${gateway}/console/lib/rules.js` });
  const bearer = `bearer.${btoa(token).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
  return {
    script: await loaded(document.body.appendChild(script)),
    read: await tried(`${gateway}/healthz`),
    blind: await tried(pause, { method: "POST", mode: "no-cors", credentials: "include", body: "{}" }),
    token: await tried(pause, { method: "POST", headers, body: "{}" }),
    socket: await loaded(new WebSocket(`${gateway.replace("http", "ws")}/v1/live`, ["edge-gateway", bearer])),
    stored: localStorage.length,
  };
}"""


def test_a_hostile_name_is_only_text_on_every_page(plant, page):
    report(plant, HOSTILE, 150, 1, 900, note=HOSTILE)
    plant.post("readings", {"machine": HOSTILE, "x": HOSTILE})

    def shows_it(*places):
        for place in places:
            expect(page.locator(place, has_text=HOSTILE).first).to_be_visible()
        assert page.evaluate("[window.harmed, document.querySelectorAll('[onerror], img[src=x]').length]") == [None, 0]

    shows_it(".verdict", ".alarm", ".ranking th")
    button(page, f"Acknowledge: hot on {HOSTILE}").click()
    shows_it("#toasts")
    page.locator(".ranking").get_by_role("link", name=HOSTILE).click()
    shows_it("h1", ".alarm", "td")
    expect(page.get_by_text("when y was 900")).to_be_visible()
    page.get_by_role("link", name="See the rule").click()
    button(page, "Preview").click()
    shows_it("td")
    for name, places in {
        "Machines": [".ranking th"],
        "Alarms": ["[aria-label='Open alarms']", "[aria-label='Cleared alarms']"],
        "Rejects": [".reject strong", ".reject pre"],
        "Tables": ["td"],
        "Audit": [".entry"],
    }.items():
        go(page, name)
        shows_it(*places)
    go(page, "SQL")
    run_query(page, f"""SELECT _time, x AS "{HOSTILE}", iif(x > 1, note, 'low') FROM readings WHERE note NOT NULL""")
    shows_it("td", "th", ".legend")
    run_query(page, f"SELECT * FROM [{HOSTILE}]")
    shows_it(".failed")
    # Should a page ever try, the browser refuses too.
    policy = page.request.get(page.url).headers["content-security-policy"]
    assert {"script-src 'self'", "require-trusted-types-for 'script'"} <= set(policy.split("; "))


@pytest.fixture
def other_origin(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><body>Another site")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_page_from_another_origin_can_do_nothing(plant, page, other_origin):
    gateway, refused = f"http://127.0.0.1:{plant.http_port}", plant.status()["http"]["refused_for_origin"]
    foreign = page.context.new_page()
    foreign.goto(other_origin)

    outcomes = foreign.evaluate(FOREIGN_ATTEMPTS, [gateway, (plant.data_dir / "token").read_text()])
    assert outcomes == dict.fromkeys(["script", "read", "blind", "token", "socket"], "blocked") | {"stored": 0}
    with foreign.expect_console_message(lambda message: "frame-ancestors" in message.text):
        foreign.evaluate(
            "(src) => document.body.append(Object.assign(document.createElement('iframe'), { src }))", gateway
        )
    foreign.close()
    status = plant.status()
    assert not status["streams"]["orders"]["paused"]
    assert status["http"]["refused_for_origin"] >= refused + 3


def test_a_reject_shows_its_reason_and_payload_and_is_retried(start, visit):
    gateway = start(
        """
        [streams.doors]
        topic = "doors"
        fields = { badge = "text" }
        [streams.staff]
        topic = "staff"
        fields = { badge = "text" }
        [tables.known]
        columns = "badge TEXT PRIMARY KEY"
        [pipelines.hire]
        sql = "SELECT badge FROM staff"
        procedure = "INSERT INTO known VALUES (:badge)"
        [pipelines.enter]
        sql = "SELECT badge, iif((SELECT count(*) FROM known), 1, json('nobody')) AS allowed FROM doors"
        """
    )
    page = visit(gateway)
    expect(page.get_by_role("heading", level=1)).to_have_text("No alarms, but no events have arrived.")
    go(page, "Rejects")
    expect(page.get_by_text("No rejects")).to_be_visible()

    assert gateway.post("doors", {"badge": "b-7"})[0] == 422
    button(page, "Show new").click()
    expect(page.locator(".reject strong")).to_contain_text("malformed JSON")
    expect(page.locator(".reject pre")).to_have_text('{"badge": "b-7"}')
    page.get_by_role("button", name="Retry reject").click()
    expect(toast(page)).to_have_text("1 event was rejected again.")

    gateway.post("staff", {"badge": "b-7"})
    button(page, "Retry all").click()
    confirm(page, "Retry all")
    expect(toast(page)).to_have_text("1 event went through.")
    expect(page.get_by_text("No rejects")).to_be_visible()
    assert gateway.sql("SELECT badge, allowed FROM enter") == [("b-7", 1)]


def test_a_stream_is_paused_and_resumed(plant, page):
    go(page, "Pipelines")
    button(page, "Pause orders").click()
    confirm(page, "Pause")
    expect(toast(page)).to_have_text("Paused orders.")
    assert plant.post("orders", {"item": "bolt"})[0] == 202
    expect(page.get_by_role("row", name="orders")).to_contain_text("Paused, 1 held")
    go(page, "Overview")
    expect(page.locator(".verdict")).to_contain_text("Stream orders is paused.")

    page.get_by_role("link", name="Stream orders").click()
    button(page, "Resume orders").click()
    expect(page.locator(".node", has_text="picking")).to_contain_text(re.compile(r"/s · p99 [\d.,]+ ms"))
    assert plant.sql("SELECT item FROM picking") == [("bolt",)]


def test_a_model_in_shadow_is_compared_promoted_and_rolled_back(plant, page):
    go(page, "Models")
    assert push(plant, bundle(times(2), 2), "?stage=shadow")["candidate"] == "2"
    report(plant, "scored", 1, 3)
    expect(page.get_by_role("row", name="Mean score").get_by_role("cell")).to_have_text(["Mean score", "2", "4"])

    for verb, version, score in [("Promote", 2, 10), ("Roll back", 1, 5)]:
        button(page, f"{verb} m").click()
        confirm(page, verb)
        expect(page.locator(".lead")).to_contain_text(f"Version {version} decides")
        assert report(plant, "scored", 5)[0]["health"][0]["y"] == score


def test_a_query_gives_a_table_a_chart_and_a_csv_file(plant, page):
    report(plant, "=queried", 1.5, 2.5, 4)
    go(page, "SQL")
    run_query(page, "SELECT machine, x FROM readings WHERE machine = '=queried'")
    rows = page.locator(".result tbody tr")
    expect(rows).to_have_count(3)
    assert cells(rows) == [["=queried", "1.5"], ["=queried", "2.5"], ["=queried", "4"]]
    page.get_by_role("img", name="Chart of x").hover()
    expect(page.locator(".reading b")).to_have_text("2.5")

    with page.expect_download() as download:
        button(page, "Download CSV").click()
    lines = download.value.path().read_text(encoding="utf-8-sig").splitlines()
    assert lines == ["machine,x", "'=queried,1.5", "'=queried,2.5", "'=queried,4.0"]

    run_query(page, "DELETE FROM machines")
    expect(page.locator(".failed")).to_contain_text(re.compile("read", re.IGNORECASE))
    assert plant.sql("SELECT y FROM machines WHERE machine = '=queried'") == [(4.0,)]


def test_a_rule_is_added_without_sql_raises_an_alarm_and_is_removed(plant, page):
    report(plant, "freezer", -30, 0, -40)
    go(page, "Rules")
    page.get_by_role("link", name="New rule").click()
    page.get_by_label("Name").fill("too cold")
    raising = page.get_by_role("group", name="Conditions that raise it")
    raising.get_by_label("Column").select_option("x")
    raising.get_by_label("Comparison").select_option(label="is below")
    raising.get_by_label("Value").fill("-20")
    button(page, "Preview").click()
    expect(page.get_by_text("It would have raised 2 alarms, for 1 machine.")).to_be_visible()
    assert plant.sql("SELECT * FROM alarms WHERE key = 'freezer'") == []

    button(page, "Apply").click()
    page.get_by_role("link", name="Change too_cold").click()
    report(plant, "freezer", -25)
    assert plant.sql("SELECT name, cleared_at FROM alarms WHERE key = 'freezer'") == [("too_cold", None)]
    button(page, "Remove").click()
    confirm(page, "Remove")
    expect(toast(page)).to_have_text("Removed rule too_cold.")
    assert [rule["name"] for rule in read(plant, "/v1/rules")] == ["hot"]


def test_a_machine_page_misses_no_event_and_an_old_alarm_does_not_hide_a_new_one(plant, page):
    report(plant, "press", 101, 1, 102)
    page.get_by_role("link", name="press · hot").click()
    latest = page.get_by_role("group", name="Latest events").locator("tbody td:nth-child(2)")
    expect(latest).to_have_text(["102", "1", "101"])
    report(plant, "press", 103, 999, 104)
    expect(latest).to_have_text(["104", "999", "103", "102", "1", "101"])

    button(page, "Acknowledge: hot on press").last.click()
    expect(page.get_by_role("dialog")).to_contain_text("Acknowledge 1 open alarm too?")
    confirm(page, "Acknowledge all")
    expect(button(page, "Acknowledged: hot on press")).to_have_count(2)


def test_a_flood_is_acknowledged_at_once_but_only_what_was_searched_for(plant, page):
    for machine in ("fan-1", "fan-2", "oven"):
        report(plant, machine, 110)
    go(page, "Alarms")
    page.get_by_label("Find by name").fill("fan-")
    expect(page.get_by_role("list", name="Open alarms").get_by_role("listitem")).to_have_count(2)
    button(page, "Acknowledge all").click()
    confirm(page, "Acknowledge all")
    expect(toast(page)).to_have_text("Acknowledged 2 alarms.")
    waiting = "SELECT key FROM alarms WHERE key IN ('fan-1', 'fan-2', 'oven') AND acknowledged_at IS NULL"
    assert plant.sql(waiting) == [("oven",)]

    page.get_by_label("Find by name").clear()
    button(page, "Acknowledge all").click()
    confirm(page, "Acknowledge all")
    wait_until(lambda: not plant.sql(waiting))


def test_the_read_role_is_told_why_it_can_change_nothing(plant, visit):
    report(plant, "watched", 200)
    page = visit(plant, "read")
    changes = []
    page.on("request", lambda request: request.method != "GET" and changes.append(request.url))
    for address, name in [
        ("", "Acknowledge: hot on watched"),
        ("pipelines", "Pause orders"),
        ("models", "Roll back m"),
        ("rejects", "Retry all"),
        ("rule?name=hot", "Apply"),
    ]:
        page.goto(f"{page.url.partition('#')[0]}#/{address}")
        expect(button(page, name)).to_be_disabled()
        button(page, name).press("Enter")
        expect(toast(page)).to_have_text("This needs the operate role, and you are signed in with read.")
    go(page, "Audit")
    expect(page.get_by_text("Only an admin can read this")).to_be_visible()
    assert changes == []


def test_no_page_scrolls_sideways_on_a_phone(plant, visit):
    name = "a_very_long_name_" * 6
    report(plant, name, 1, 2000)
    plant.post("readings", {"machine": name, "x": name})
    page = visit(plant, viewport={"width": 320, "height": 640}, has_touch=True, color_scheme="dark")

    def fits():
        wait_for_the_page(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, page.url

    for each in MENU:
        go(page, each)
        if each == "SQL":
            run_query(page, "SELECT * FROM health")
            page.locator(".result").wait_for()
        fits()
    page.locator(".ranking").get_by_role("link", name=name).click()
    page.get_by_role("img", name="Chart of y").wait_for()
    fits()
    page.get_by_role("link", name="See the rule").click()
    page.locator(".summary").wait_for()
    fits()


def test_the_keyboard_is_enough(plant, visit):
    report(plant, "typed", 300)
    page = visit(plant)

    def press(target):
        target.wait_for()
        for _ in range(60):
            page.keyboard.press("Tab")
            if target.evaluate("(node) => node.matches(':focus-visible')"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {target}")

    press(button(page, "Skip to the content"))
    expect(page.get_by_role("main")).to_be_focused()
    press(button(page, "Acknowledge: hot on typed"))
    expect(button(page, "Acknowledged: hot on typed")).to_be_focused()

    press(page.get_by_role("link", name="Pipelines"))
    press(button(page, "Pause orders"))
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Pause orders")).to_be_focused()
    assert not plant.status()["streams"]["orders"]["paused"]

    press(button(page, "Light or dark"))
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_a_lost_gateway_is_never_shown_as_well_and_is_found_again(plant, page):
    plant.kill()
    try:
        expect(page.get_by_role("heading", level=1)).to_have_text("Unknown: the gateway cannot be reached.")
        expect(page.get_by_role("alert")).to_contain_text("Not connected to the gateway. What you see is from")
        page.get_by_role("link", name="Tables").click()
        expect(page.locator(".failed")).to_contain_text("The gateway does not answer.")
    finally:
        plant.start()
    report(plant, "meanwhile", 7)
    expect(page.get_by_role("row", name="meanwhile 7")).to_be_visible()
    expect(page.locator(".pulse")).to_have_text("Live")
    report(plant, "meanwhile", 8)
    expect(page.get_by_role("row", name="meanwhile 8")).to_be_visible()


def test_a_link_works_once_and_a_token_until_it_is_revoked(plant, visit):
    link = sign_in_link(plant)
    page = visit(link)
    button(page, "Sign out").click()
    page.get_by_label("Token").wait_for()
    page.goto(link)
    expect(page.get_by_text("That link has been used, or is too old.")).to_be_visible()

    page.get_by_label("Token").fill("wrong")
    button(page, "Sign in").click()
    expect(page.get_by_text("The gateway does not know that token.")).to_be_visible()
    token = json.loads(plant.request("/v1/tokens", {"name": "visitor", "role": "read"})[1])["token"]
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()
    expect(page.locator(".pulse")).to_have_text("Live")
    assert plant.cli("token", "revoke", "visitor").returncode == 0
    expect(page.get_by_text("Your sign-in has ended.")).to_be_visible()

"""A polled device, with the polls made by hand."""

import sqlite3
from types import SimpleNamespace

import pytest

from gateway.config.load import load_settings
from gateway.core.log import Instant
from gateway.core.site import Site
from gateway.sources.serial import lines
from gateway.store.migrations import migrate
from tests.serial_lines.test_ports import config

POLL = None


@pytest.mark.parametrize(
    ("terminator", "steps", "expected", "requests"),
    [
        pytest.param("\\r", [POLL, b"1\r\n", POLL, b"2\r\n", POLL, b"3\r\n"], [b"1", b"2", b"3"], 3, id="LF is left"),
        pytest.param("\\n", [POLL, b"12", POLL, POLL, POLL, b"3.4\n", POLL, b"5\n"], [b"5"], 4, id="a late tail"),
        pytest.param("\\n", [POLL, b"1", POLL, b"1\n2", POLL, b"2\n"], [b"11", b"22"], 2, id="it never rests"),
    ],
)
def test_polls_cost_no_whole_line_and_pass_no_piece(site, monkeypatch, terminator, steps, expected, requests):
    gateway = site(config(f'poll = "1s"\nrequest = "P"\nterminator = "{terminator}"'))
    db, clock, sent, events = sqlite3.connect(":memory:", isolation_level=None), [0.0], [], []
    migrate(db)
    monkeypatch.setattr(lines, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    source = lines.LineSource("scale", Site(load_settings(gateway.file)), db, lambda: 0, lambda: None)
    source.wire = SimpleNamespace(is_clear=True, send=sent.append)
    source.opened()
    for step in steps:
        if step is POLL:
            clock[0] += 1
            source.tick()
        else:
            source.received(step)
    source.collect(events, Instant(0, 0), False)
    assert ([text for origin, text in events if not origin.fault], len(sent)) == (expected, requests)

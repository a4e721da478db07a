"""What every destination must do."""

import math
import random

import pytest

from gateway.drains.destination import Outage
from gateway.values import INT_MAX, INT_MIN
from tests.drains.parcels import T0, notes, parcel, rows_of, samples
from tests.drains.upstreams import LOCAL, TAKE_ANY_ROW, UPSTREAMS

networked = pytest.mark.parametrize("upstream", [name for name in UPSTREAMS if name not in LOCAL], indirect=True)
choosy = pytest.mark.parametrize("upstream", [name for name in UPSTREAMS if name not in TAKE_ANY_ROW], indirect=True)


def noise(count, after=0):
    """Rows that compress badly."""
    chance = random.Random(after)
    return notes(*(chance.randbytes(100).hex() for _ in range(count)), after=after)


def assert_holds(upstream, *parcels, may_repeat=False):
    columns = {name: kind for each in parcels for name, kind in each.columns.items()}
    rows = upstream.rows(parcels[0].span.source, columns)
    if may_repeat and not upstream.is_exactly_once:
        rows = [row for at, row in enumerate(rows) if row not in rows[:at]]
    assert rows == [dict.fromkeys(columns) | row for row in rows_of(*parcels)]


def test_every_kind_and_null_arrives_as_it_was(upstream, courier):
    columns = {"n": "int", "x": "float", "note": "text", "ok": "bool", "at": "time", "wave": "floats"}
    sent = parcel(
        columns,
        [
            (7, 0.1, "seven", 1, T0 + 123_456, samples(0.1, -2.5, math.nan)),
            (None,) * 6,
            (INT_MIN, -1.7976931348623157e308, "", 0, -1, samples()),
            (INT_MAX, 5e-324, "null", 1, 0, samples(3.4028234e38, 1e-45)),
            (0, 3.0, "0", 0, 253_402_000_000_000_000, samples(0)),
        ],
    )
    assert courier(upstream.keys()).send(sent) == []
    assert_holds(upstream, sent)


def test_order_is_kept_across_pages_and_parcels_and_sources_stay_apart(upstream, courier):
    sender, parcels = courier(upstream.keys()), [noise(250), noise(1, 250), noise(120, 251)]
    other = parcel({"n": "int"}, [(1,), (2,)], source="alarms")
    for each in (*parcels[:2], other, parcels[2]):
        assert sender.send(each) == []
    assert_holds(upstream, *parcels)
    assert_holds(upstream, other)


def test_an_empty_parcel_leaves_no_row(upstream, courier):
    sender, later = courier(upstream.keys()), notes("a", after=1)
    assert sender.send(notes()) == []
    assert upstream.rows() == []
    sender.send(later)
    assert_holds(upstream, later)


def test_the_same_span_again_even_after_a_restart(upstream, courier):
    sender, sent = courier(upstream.keys()), noise(5)
    sender.send(sent)
    sender.send(sent)
    sender.close()
    courier(upstream.keys()).send(sent)
    assert_holds(upstream, sent, may_repeat=True)


def test_a_column_added_later_and_one_removed(upstream, courier):
    sender = courier(upstream.keys())
    parcels = [notes("a"), parcel({"note": "text", "n": "int"}, [("b", 2)], 1), parcel({"n": "int"}, [(3,)], 2)]
    for each in parcels:
        sender.send(each)
    assert_holds(upstream, *parcels)


def test_odd_names_and_texts_stay_as_they_are(upstream, courier):
    names = ["select", "Mixed Case", 'a"b', "a'b; DROP TABLE x; --", "100%s", "{from}", "größe", "count(*)", "a.b"]
    texts = ["'); DROP TABLE x; --", 'a"b', "\\N", "\\.", "\t\r\n\\", "\n\\.\n", "%s {x}", "☃ 𝄞\u2028", " ", "\x01\x7f"]
    sent = parcel(dict.fromkeys(names, "text"), [(text,) * len(names) for text in texts], source="Order")
    assert courier(upstream.keys()).send(sent) == []
    assert_holds(upstream, sent)


def test_the_urgent_lane_works_beside_the_other(upstream, courier):
    slow, urgent = courier(upstream.keys()), courier(upstream.keys(), is_urgent=True)
    readings, alarms = [notes("a"), notes("b", after=1)], [notes("c", after=at, source="alarms") for at in (0, 1)]
    for reading, alarm in zip(readings, alarms, strict=True):
        slow.send(reading)
        urgent.send(alarm)
    assert_holds(upstream, *readings)
    assert_holds(upstream, *alarms)


@choosy
def test_a_row_that_can_never_be_taken_costs_only_itself(upstream, courier):
    text, words = upstream.impossible
    sent = notes("a", "b", text, "c", "d", page_size=2)
    (refusal,) = courier(upstream.keys()).send(sent)
    rows = rows_of(sent)
    assert tuple(refusal.row) == tuple(rows.pop(2).values())
    assert words in refusal.reason and upstream.secret not in refusal.reason
    assert upstream.rows("readings", sent.columns) == rows


@choosy
def test_such_a_row_does_not_block_when_it_is_the_first_and_alone(upstream, courier):
    sender, later = courier(upstream.keys()), notes("a", after=1)
    assert len(sender.send(notes(upstream.impossible[0]))) == 1
    assert sender.send(later) == []
    assert_holds(upstream, later)


@networked
@pytest.mark.parametrize("seconds", [0.05, None], ids=["then cut", "then silence"])
def test_a_lost_reply(upstream, courier, seconds):
    sender, parcels = courier(upstream.keys() | {"timeout": "400ms"}), [noise(3), noise(20, 3)]
    sender.deliver(parcels[0])
    upstream.proxy.swallow(marker=upstream.commit_marker, seconds=seconds)
    assert sender.deliver(parcels[1]) == []
    assert upstream.proxy.faults["swallowed"] == 1 and upstream.proxy.connections > 1
    assert_holds(upstream, *parcels, may_repeat=True)


@networked
def test_a_cut_in_the_middle_is_an_outage(upstream, courier):
    sender, sent = courier(upstream.keys()), noise(300)
    # Not just once, since a request on a kept connection is made again.
    upstream.proxy.most_per_connection = 15_000
    with pytest.raises(Outage):
        sender.send(sent)
    upstream.proxy.behave()
    assert sender.send(sent) == []
    assert_holds(upstream, sent, may_repeat=True)


@networked
def test_a_link_that_fails_at_random(upstream, courier):
    sender, parcels = courier(upstream.keys()), [noise(20, after) for after in range(0, 200, 20)]
    upstream.proxy.misbehave(seed=7, mean_bytes=12_000)
    for each in parcels:
        assert sender.deliver(each, tries=50) == []
    assert upstream.proxy.faults["cuts"] and upstream.proxy.faults["swallowed"]
    assert_holds(upstream, *parcels, may_repeat=True)


@networked
def test_down_at_the_start_and_again_later(upstream, courier):
    upstream.proxy.down()
    sender, parcels = courier(upstream.keys()), [noise(2), noise(2, 2)]
    for each in parcels:
        upstream.proxy.down()
        with pytest.raises(Outage, match="refused"):
            sender.send(each)
        upstream.proxy.up()
        assert sender.send(each) == []
    assert_holds(upstream, *parcels)


@networked
def test_a_connection_that_was_closed_while_idle_is_no_outage(upstream, courier):
    sender, parcels = courier(upstream.keys()), [noise(2), noise(2, 2)]
    sender.send(parcels[0])
    upstream.proxy.cut()
    sender.send(parcels[1])
    assert_holds(upstream, *parcels)


@networked
def test_what_is_sent_is_paid_for_in_small_pieces(upstream, courier):
    sender = courier(upstream.keys())
    assert upstream.proxy.connections == 0
    sender.send(noise(1_500))
    assert sum(sender.spent) == pytest.approx(upstream.proxy.sent, rel=0.05)
    assert max(sender.spent) <= 64 * 1024


@networked
def test_no_outage_shows_a_secret(upstream, courier):
    sender = courier(upstream.keys() | (upstream.wrong_login or {}))
    for fault in (lambda: upstream.proxy.cut_after(20), upstream.proxy.down, upstream.proxy.up):
        fault()
        if fault != upstream.proxy.up or upstream.wrong_login:
            with pytest.raises(Outage) as raised:
                sender.send(notes("a"))
            assert str(raised.value) and upstream.secret not in str(raised.value)
    assert upstream.rows() == []

"""The parts that do no I/O, on a simulated clock."""

import random
from collections import Counter, deque

import pytest

from gateway.core.log import Instant, Origin
from gateway.decode.registers import Span
from gateway.sources.backlog import WAITING_BYTES
from gateway.sources.modbus.ledger import SECONDS_REMEMBERED, Ledger, fits
from gateway.sources.modbus.turns import SECONDS_BETWEEN_INTRUSIONS, Job, Turns, Unit
from gateway.sources.polling import PolledSource, Rhythm
from tests.polling.support import answer_for, rtu


@pytest.mark.parametrize("seed", range(50))
def test_no_rtu_answer_is_taken_for_another_however_late_lost_or_noisy(seed):
    chance, ledger, owed, taken = random.Random(seed), Ledger(), {1: deque(), 2: deque()}, 0
    for serial in range(500):
        unit, wanted = chance.choice([1, 2]), Span("holding", serial, chance.choice([1, 1, 2]))
        span = ledger.marker_before(unit, wanted, 0) or wanted
        ledger.sent(unit, span, 0)
        if chance.random() < 0.85:
            owed[unit].append(rtu(unit, b"\x83\x06" if chance.random() < 0.1 else answer_for(unit, *span[1:])))
        data = chance.randbytes(chance.choice([0, 0, 5]))
        for frames in owed.values():
            while frames and chance.random() < 0.7:
                data += frames.popleft()
        step = chance.choice([1, 3, 1000])
        for sender, answer in (each for at in range(0, len(data), step) for each in ledger.feed(data[at : at + step])):
            if span is wanted and sender == unit and fits(answer, span) and answer[0] == 3:
                assert answer == answer_for(unit, *span[1:])
                taken += 1
    assert taken > 30


def test_a_unit_that_ignores_markers_is_asked_again_in_the_end():
    ledger, span = Ledger(), Span("holding", 0, 2)
    ledger.sent(1, span, 0)
    assert ledger.marker_before(1, span, 1) == Span("holding", 0, 1)
    assert ledger.marker_before(1, span, SECONDS_REMEMBERED) is None


def run_bus(period, timeout, answering=0.02):
    """Ten minutes of units 1 to 3 and dead unit 4. Gives, after a first minute, (unit, lateness) for each poll."""
    turns, now, polls = Turns(timeout), 0.0, []
    jobs = [Job(Unit(unit), None, Rhythm(period * 10**6, Counter())) for unit in (1, 2, 3, 4)]
    for job in jobs:
        job.rhythm.due = 0.0
    while now < 660:
        if not (ready := turns.ready(jobs, 1, now)):
            now += 0.01
            continue
        job = ready[0]
        polls += [(job.unit.id, now - job.due)] * (now >= 60)
        now += timeout if job.unit.id == 4 else answering
        if job.unit.id == 4:
            turns.note_silence(job, now)
        job.rhythm.advance(now)
    return polls


def test_on_a_bus_with_idle_time_a_dead_unit_delays_nobody():
    polls = run_bus(period=1, timeout=0.5)
    assert max(lateness for unit, lateness in polls if unit != 4) < 3 * 0.02
    assert 15 <= Counter(unit for unit, _ in polls)[4] <= 20


@pytest.mark.parametrize("answering", [0.02, 0.6])
def test_on_a_bus_without_it_a_dead_unit_is_still_tried_but_seldom(answering):
    polls = run_bus(period=1, timeout=2, answering=answering)
    assert 10 <= Counter(unit for unit, _ in polls)[4] <= 600 / SECONDS_BETWEEN_INTRUSIONS


def test_missed_periods_are_skipped_and_counted():
    rhythm = Rhythm(10**6, counts := Counter())
    rhythm.due = 100.0
    rhythm.advance(100.2)
    assert (rhythm.due, counts["skipped"]) == (101, 0)
    rhythm.advance(104.5)
    assert (rhythm.due, counts["skipped"]) == (105, 3)


def test_waiting_readings_are_bounded():
    source, events, reading = PolledSource("plc", lambda: None), [], (Origin("s"), bytes(2**20))
    for _ in range(20):
        source.keep([reading])
    source.collect(events, Instant(0, 0), False)
    assert len(events) == WAITING_BYTES // 2**20 == 20 - source.tally()["readings_dropped"]
    source.keep([reading, (Origin("gone"), b"")])
    source.drop_all_but({"s"})
    source.collect(events := [], Instant(0, 0), False)
    assert events == [reading]

"""What the bridge promises, on a simulated link."""

import sqlite3
from collections import Counter

import pytest

from gateway.bridge import inbox, journal, messages
from gateway.bridge.boots import BOOTS_PER_SOURCE
from gateway.bridge.messages import Outcome
from gateway.bridge.session import Session
from tests.bridge.device import COUNT, EVERY, INVALID, OK, WAVE
from tests.bridge.simulation import MS, WALL, World, new_database, samples

SECOND = 1_000 * MS


def stream(world, steps, each=1):
    for _ in range(steps):
        world.record(each)
        world.advance()


@pytest.mark.parametrize("seed", range(6))
def test_faults_of_every_kind_leave_each_reading_stored_once_or_accounted_for(device, seed):
    wraps = {"first_seq": 2**32 - 200, "first_tick": 2**32 - 2_000} if seed % 2 else {}
    world = World(device, seed, noise=0.002, drift=0.003, echo=seed % 3 == 0, ring=[512, 4096][seed // 3], **wraps)
    chance, orders, unstored_at_reset = world.chance, {}, {}
    for _ in range(4_000):
        world.record(chance.choice([0, 1, 1, 2]))
        world.advance(commit_chance=0.4)
        luck = chance.random() * 1_000
        if luck < 1:
            unstored_at_reset[world.life] = device.state.pending
            world.reset_device()
        elif luck < 3:
            world.restart_gateway()
        elif luck < 5:
            world.commit(then_die=True)
        elif luck < 25:
            order = world.command(str(len(orders)).encode(), chance.choice([30 * MS, 2 * SECOND]))
            orders[order.payload] = order
        if chance.random() < (0.003 if world.can_commit else 0.03):
            world.can_commit = not world.can_commit
    world.can_commit = True
    world.settle()

    numbers = world.numbers()
    assert numbers == sorted(set(numbers))
    assert len(numbers) > 1_000
    for reading in world.readings():
        n = reading["n"]
        assert reading.get("g", reading.get("celsius")) == (
            [s / 1000 for s in samples(n)] if n % 7 == 3 else n % 5000 / 100
        )
    assert world.worst_time_error() < 30 * MS

    # Within a life, what is stored is an unbroken run of what the ring took, and the log explains every hole.
    reported = {}
    for boot, what, count in world.log("boot, what, count"):
        assert what in ("boot", "overflow")
        assert (what == "boot") == (boot not in reported)
        reported[boot] = reported.get(boot, 0) + (count if what == "overflow" else 0)
    stored, losses = set(numbers), []
    for life in range(1, world.life + 1):
        offered = [(n, taken) for n, (own, _, taken) in enumerate(world.offered) if own == life]
        taken = [n for n, was_taken in offered if was_taken]
        kept = [n for n in taken if n in stored]
        assert kept == taken[: len(kept)]
        assert len(taken) - len(kept) <= unstored_at_reset.get(life, 0)
        dropped = [n for n, was_taken in offered if not was_taken]
        surely = len(dropped) if life == world.life else sum(n < max(kept, default=0) for n in dropped)
        losses.append((surely, len(dropped)))
    assert sum(least for least, _ in losses) <= sum(reported.values()) <= sum(most for _, most in losses)
    assert list(reported.values())[-1] == losses[-1][0]

    assert max(Counter((payload, life) for payload, life, _ in world.executions).values()) == 1
    assert all(time <= orders[payload].deadline for payload, _, time in world.executions)
    executed = [orders[payload].id for payload, _, _ in world.executions]
    assert {number for number, outcome in world.outcomes.items() if outcome == Outcome.DONE} <= set(executed)
    assert len(executed) > 20


def test_a_noisy_link_keeps_most_of_its_speed(device):
    world = World(device, noise=0.0005, ring=60_000)
    world.settle()
    world.record(2_000)
    clean = sum(23 + (6 + 2 * (n % 60) if n % 7 == 3 else 6) for n in range(2_000)) / world.budget * world.step
    assert world.settle() < 2 * clean
    assert world.numbers() == list(range(2_000))


def test_an_overflow_is_logged_where_it_happened(device):
    world = World(device, ring=100, first_seq=40)
    world.record(3)
    assert device.record(COUNT, "u1 i40000") == INVALID
    world.record(20)
    world.settle()
    world.record()
    world.settle()
    assert world.numbers() == [0, 1, 2, 3, 4, 5, 23]
    assert world.log("what, count, seq") == [("boot", 1, 40), ("invalid", 1, 43), ("overflow", 17, 47)]


def test_a_gateway_that_cannot_commit_holds_a_bounded_queue_and_causes_no_storm(device, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_WAITING_BYTES", 20_000)
    monkeypatch.setattr("gateway.bridge.entries.MAX_WAITING_BYTES", 20_000)
    world = World(device, ring=60_000)
    world.settle()
    world.can_commit = False
    world.record(2_000)
    world.advance(3 * SECOND)
    before = world.up.bytes
    world.advance(5 * SECOND)
    assert world.up.bytes - before < 5 * 100
    assert 20_000 <= world.session.inbox.size < 21_000
    assert device.state.pending == 2_000
    world.can_commit = True
    world.settle()
    assert world.numbers() == list(range(2_000))


@pytest.mark.parametrize("restarts", [False, True])
def test_readings_keep_their_times_through_an_hour_without_a_gateway(device, restarts):
    world = World(device, drift=0.004, first_tick=2**32 - 1_800_000, ring=8_000)
    stream(world, 20)
    world.settle()
    world.is_running = False
    for _ in range(60):
        world.now += 60 * SECOND
        world.advance()
        world.record()
    world.is_running = True
    if restarts:
        world.restart_gateway()
    world.settle()
    assert len(world.numbers()) == 80
    assert world.worst_time_error() < 10 * MS
    assert world.session.boot.clock.drift_ppm == pytest.approx(4_000, abs=10)
    assert device.state.wall_ms == pytest.approx((WALL + world.now) / MS, abs=10)


def test_a_device_under_another_source_name_goes_on_where_it_was(device):
    world = World(device)
    world.settle()
    world.down.is_cut = True
    stream(world, 10)
    world.advance(50 * MS)
    assert (len(world.numbers()), device.state.pending) == (10, 10)
    world.down.is_cut = False
    world.restart_gateway("other")
    world.settle()
    assert (world.numbers(), world.log()) == (list(range(10)), [("boot", 1)])


def test_a_device_that_moves_to_another_port_before_a_commit_is_not_stored_twice(device):
    world = World(device)
    world.settle()
    world.record(10)
    world.advance(50 * MS, commit_chance=0)
    first, world.session = world.session, Session(world.boots, "other")
    world.record(5)
    world.advance(500 * MS, commit_chance=0)
    for source, session in [("other", world.session), ("motor", first)]:
        taken = session.take()
        world.db.executemany("INSERT INTO readings VALUES (?, ?, ?)", taken.readings)
        journal.write_inbox(world.db, source, taken, WALL)
    assert len(world.numbers()) == 15
    world.restart_gateway("other")
    world.settle()
    assert sorted(world.numbers()) == list(range(15))


def test_a_new_database_takes_what_the_device_still_has(device):
    world = World(device)
    world.record(5)
    world.settle()
    world.record(3)
    world.db = new_database()
    world.restart_gateway()
    world.settle()
    assert (world.numbers(), world.log("what, seq")) == ([5, 6, 7], [("boot", 5)])


def test_a_restored_backup_logs_what_it_lacks(device):
    world, backup = World(device), sqlite3.connect(":memory:", isolation_level=None)
    world.record(2)
    world.settle()
    world.db.backup(backup)
    world.record(4)
    world.settle()
    world.record()
    world.db = backup
    world.restart_gateway()
    world.settle()
    assert (world.numbers(), world.log("what, count, seq")) == ([0, 1, 6], [("boot", 1, 0), ("gap", 4, 2)])


def test_an_offer_that_reaches_the_next_boot_too_loses_nothing(device):
    world = World(device)
    world.record(5)
    world.settle()
    first = world.session.boot.id
    world.reset_device()
    device.step(0, messages.offer(first), budget=0)
    world.record(10)
    world.settle()
    assert world.session.boot.id != first
    assert world.numbers() == list(range(15))


def test_a_device_that_keeps_resetting_fills_neither_table(device, monkeypatch):
    monkeypatch.setattr(journal, "MAX_LOG_ROWS", 10)
    world = World(device)
    world.settle()
    quiet = world.session.boot.id
    world.restart_gateway("restless")
    for _ in range(BOOTS_PER_SOURCE + 5):
        world.reset_device()
        world.advance(100 * MS)
    kept = {boot for (boot,) in world.db.execute("SELECT boot FROM _bridge_boots")}
    assert kept == world.boots.known.keys()
    assert (len(kept), quiet in kept, len(world.log())) == (BOOTS_PER_SOURCE + 1, True, 10)


def test_a_command_overtakes_a_backlog(device):
    world = World(device, ring=60_000)
    world.settle()
    world.record(2_000)
    world.advance(20 * MS)
    world.command(b"now", SECOND)
    world.advance(30 * MS)
    assert world.outcomes == {0: Outcome.DONE}
    assert device.state.pending > 1_500


def test_commands_run_once_although_the_gateway_forgets_that_they_ran(device):
    world = World(device)
    world.settle()
    world.can_commit = False
    for number in range(10):
        world.command(b"%d" % number, 20 * SECOND)
    for _ in range(3):
        world.advance(SECOND)
        world.restart_gateway()
    world.can_commit = True
    world.settle()
    assert [payload for payload, _, _ in world.executions] == [b"%d" % number for number in range(10)]


def test_a_command_that_sat_in_a_buffer_is_not_run(device):
    world = World(device, drift=-0.005)
    world.settle()
    world.down.delay = 1_001 * MS
    world.command(b"late", SECOND)
    world.advance(3 * SECOND)
    assert (world.executions, world.outcomes) == ([], {0: Outcome.UNANSWERED})


def test_each_way_that_a_command_ends(device):
    world = World(device, rx=48)
    world.command(b"", MS)
    world.settle()
    for payload, name in [(b"refuse", b"stop"), (b"", b"start"), (b"x" * 25, b"stop"), (b"x" * 24, b"stop")]:
        world.command(payload, SECOND, name)
    world.settle()
    assert [outcome.name for outcome in world.outcomes.values()] == ["EXPIRED", "FAILED", "UNKNOWN", "TOO_LONG", "DONE"]


def test_a_reading_that_takes_many_seconds_on_a_slow_line_arrives(device):
    world = World(device, step=50 * MS, ring=8_192, tx=4_200)
    world.settle()
    world.budget = 24  # 4,800 baud
    assert device.record(WAVE, "u0 h" + ",".join(["257"] * 2_000)) == OK
    world.settle()
    assert ([len(each["g"]) for each in world.readings()], world.session.problem) == ([2_000], None)


@pytest.mark.parametrize("was_connected", [False, True])
def test_a_device_that_cannot_hear_is_a_problem_until_it_can(device, was_connected):
    world = World(device, step=50 * MS)
    if was_connected:
        world.settle()
    world.down.is_cut = True
    world.advance(8 * SECOND)
    assert world.session.problem is None
    world.advance(5 * SECOND)
    assert "does not answer" in world.session.problem
    world.down.is_cut = False
    world.advance(3 * SECOND)
    assert world.session.problem is None


def test_a_float_arrives_as_the_firmware_wrote_it(device):
    world = World(device)
    assert device.record(EVERY, "u1 i1 u1 i1 u1 i1 f21.7 b1 t g") == OK
    world.settle()
    assert world.readings()[0]["f32"] == 21.7

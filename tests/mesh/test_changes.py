"""Gateways whose configurations differ, and logs that are trimmed."""

import io

import pytest

from gateway.errors import ConfigError
from gateway.files.tables import insert_missing
from gateway.mesh.records import FORMAT, encode
from gateway.mesh.replica import Offer
from tests.mesh.conftest import do, everywhere, scripted
from tests.mesh.world import copy_of

COLUMNS = "k TEXT PRIMARY KEY, n INTEGER NOT NULL"
ADD = "INSERT INTO t (k, n) VALUES (:k, :v) ON CONFLICT DO UPDATE SET n = n + :v"


def config(columns=COLUMNS, rules='n = "counter"', more="", **procedures):
    return scripted(f'{more}\n[tables.t]\ncolumns = "{columns}"\nreplicate = {{ {rules} }}', add=ADD, **procedures)


NOTED = config(f"{COLUMNS}, note INT DEFAULT 7", note="UPDATE t SET note = :v WHERE k = :k")


def test_a_new_column_waits_at_the_peers_until_they_declare_it(mesh):
    world, a, b = mesh(config())
    do(b, "add", "old", 1)
    a.reload(NOTED)
    do(a, "add", v=1), do(a, "note", v=5)
    world.settle()
    do(b, "add", v=1), do(b, "add", "new", 1)
    world.settle()
    assert everywhere(world, "SELECT k, n FROM t ORDER BY k") == [("new", 1), ("old", 1), ("x", 2)]
    b.reload(NOTED)
    assert everywhere(world, "SELECT k, note FROM t ORDER BY k") == [("new", 7), ("old", 7), ("x", 5)]


def test_rows_loaded_just_before_their_table_changes_are_kept(mesh):
    world, a, b = mesh(config())
    b.reload(NOTED)
    do(b, "add", v=1), do(b, "note", v=5)
    world.settle()
    insert_missing(a.db, "t", ["k", "n"], [("y", 2)])
    a.reload(NOTED)
    world.settle()
    assert everywhere(world, "SELECT * FROM t ORDER BY k") == [("x", 1, 5), ("y", 2, 7)]


def test_a_peer_is_a_witness_only_once_it_has_the_records_of_earlier_runs(mesh):
    world, a, _ = mesh(config())
    world.split(a)
    do(a, "add", v=1)
    world.cuts = {(a.id, world.nodes[1].id)}
    a.restart()
    world.run(2)
    assert not a.replica.is_witnessed
    world.heal()
    assert a.replica.is_witnessed


def test_a_default_is_not_a_write(mesh):
    world, a, b = mesh(config())
    do(a, "add", v=1)
    world.settle()
    a.reload(NOTED), b.reload(NOTED)
    world.split(a)
    do(a, "note", v=5)
    world.run(1)
    do(b, "add", v=1)
    world.heal()
    assert everywhere(world, "SELECT n, note FROM t") == [(2, 5)]


def test_a_table_waits_at_a_peer_that_lacks_it_or_has_dropped_it(mesh):
    world, a, b = mesh("")
    a.reload(config())
    do(a, "add", v=1), do(a, "add", "y", 1)
    world.settle()
    b.reload(config())
    assert everywhere(world, "SELECT * FROM t ORDER BY k") == [("x", 1), ("y", 1)]
    b.reload("")
    a.reload(config(remove="DELETE FROM t WHERE k = :k"))
    do(a, "add", v=1), do(a, "remove", "y")
    world.settle()
    b.reload(config())
    assert everywhere(world, "SELECT * FROM t") == [("x", 2)]


def test_a_table_that_begins_to_replicate_brings_each_gateways_rows(mesh):
    world, a, b = mesh(config().replace('replicate = { n = "counter" }', ""))
    do(a, "add", v=1), do(b, "add", v=2)
    with pytest.raises(ConfigError, match="would be added up"):
        a.reload(config(rules='n = "escrow"'))
    a.reload(config())
    world.settle()
    b.reload(config())
    world.settle()
    assert everywhere(world, "SELECT * FROM t") == [("x", 3)]


def test_a_row_that_does_not_fit_pauses_its_origin_alone_and_is_never_skipped(mesh):
    world, a, b, c = mesh(config(), 3)
    b.reload(config(f"{COLUMNS}, note INT NOT NULL"))
    world.cut(c)
    do(a, "add", v=1)
    c.reload(NOTED)
    do(c, "add", "y", 1)
    world.cuts = {(a.id, c.id), (c.id, a.id)}
    world.run(3)
    assert b.rows("SELECT * FROM t") == [("y", 1, 7)]
    assert b.replica.inbox.paused == {
        a.replica.log.origin: "a row does not fit `t`: NOT NULL constraint failed: t.note"
    }
    b.reload(NOTED)
    world.heal()
    assert everywhere(world, "SELECT k, n FROM t ORDER BY k") == [("x", 1), ("y", 1)]


def test_what_a_peer_committed_stands_against_our_check(mesh):
    world, a, b = mesh(config())
    b.reload(config(COLUMNS.replace("KEY", "KEY CHECK (k != 'x')")))
    do(a, "add", v=1)
    world.settle()
    assert everywhere(world, "SELECT * FROM t") == [("x", 1)]
    b.db.execute("SAVEPOINT test")
    with pytest.raises(b.db.IntegrityError):
        b.db.execute("UPDATE t SET k = 'x'")


def test_a_rule_cannot_change_and_the_old_engine_goes_on(mesh):
    world, a, _ = mesh(config())
    with pytest.raises(ConfigError, match=r"`t\.n` merges by counter so far, and cannot merge by max"):
        a.reload(config(rules='n = "max"'))
    do(a, "add", v=1)
    world.settle()
    assert everywhere(world, "SELECT * FROM t") == [("x", 1)]


def test_gateways_that_give_a_column_two_rules_pause_each_other(mesh):
    world, a, b = mesh("")
    a.reload(config()), b.reload(config(rules='n = "max"'))
    do(a, "add", v=1)
    world.run(2)
    assert list(b.replica.inbox.paused.values()) == ["`t.n` merges by max so far, and cannot merge by counter"]


@pytest.mark.parametrize(("data", "reason"), [(encode([FORMAT + 1, "new"]), "upgrade it"), (b"\xc1", "cannot be read")])
def test_a_record_that_cannot_be_read_pauses_its_origin(mesh, data, reason):
    _, a, _ = mesh(config())
    a.replica.inbox.receive(5, 1, data)
    assert reason in a.replica.inbox.paused[5]
    assert (a.replica.inbox.received(5), a.replica.inbox.has_room(5)) == (0, False)


def test_a_cut_off_snapshot_changes_nothing(mesh):
    world, a, b = mesh(config())
    world.split(a)
    do(a, "add", v=1)
    a.replica.write_snapshot(a.db, file := io.BytesIO())
    b.replica.offer = Offer(io.BytesIO(file.getvalue()[:-3]), world.snapshot_ends.append)
    b.step()
    assert "its snapshot cannot be read" in world.snapshot_ends[-1]
    assert b.rows("SELECT * FROM t") == []
    world.heal()
    assert everywhere(world, "SELECT * FROM t") == [("x", 1)]


def test_a_split_that_outgrows_the_log_on_both_sides_loses_nothing(mesh):
    world, a, b = mesh(config(more='peers.log_size = "2kB"', remove="DELETE FROM t WHERE k = :k"))
    do(a, "add", "gone", 1)
    world.settle()
    world.split(a)
    do(b, "remove", "gone")
    for _ in range(100):
        do(a, "add", v=1), do(b, "add", v=2)
        assert max(a.replica.log.size, b.replica.log.size) <= 2_000
    world.heal()
    assert everywhere(world, "SELECT * FROM t") == [("x", 300)]
    assert a.replica.counts["records_dropped"] > 50


def test_the_log_is_kept_for_a_peer_that_is_away_and_then_trimmed(mesh):
    world, a, b, c = mesh(config(), 3)
    c.crash()
    for _ in range(5):
        do(a, "add", v=1)
    world.settle()
    assert (a.replica.log.count, b.replica.log.count) == (5, 5)
    a.crash()
    snapshots = c.start().replica.counts["snapshots"]
    world.settle()
    assert (c.rows("SELECT * FROM t"), c.replica.counts["snapshots"]) == ([("x", 5)], snapshots)
    a.start()
    world.settle()
    assert everywhere(world, "SELECT count(*) FROM _mesh_log") == [(0,)]
    assert (a.replica.log.count, a.replica.log.size) == (0, 0)


def test_restarts_swell_neither_rows_nor_records_nor_notes(mesh):
    world, a, b = mesh(config())
    sizes, backup = [], copy_of(b.db)
    for _ in range(12):
        do(a.restart(), "add", v=1)
        world.settle()
        world.cut(a)
        do(a, "add", v=1)
        world.age += 10**7
        a.replica.talk.beat()
        note = a.replica.talk.outgoing[-1][1]
        lengths = "SELECT length(state), (SELECT length(record) FROM _mesh_log) FROM _mesh_rows WHERE name = 't'"
        sizes.append((*a.rows(lengths)[0], len(note)))
        world.heal()
    assert all(last <= early + 2 for last, early in zip(sizes[-1], sizes[2], strict=True))
    do(b.restore(backup), "add", v=100)
    world.settle()
    assert everywhere(world, "SELECT * FROM t") == [("x", 124)]


def test_a_newer_backup_may_bring_back_what_an_older_one_had_lost(mesh):
    world, a, b = mesh(config(more='peers.log_size = "1B"'))
    do(b, "add", v=1)
    world.settle()
    older = copy_of(b.db)
    world.split(b)
    do(b, "add", v=10)
    newer = copy_of(b.db)
    b.restore(older)
    world.heal()
    for node in (a, b, a, b):
        do(node.restart(), "add", v=100)
        world.settle()
    b.restore(newer)
    world.settle()
    assert everywhere(world, "SELECT * FROM t") == [("x", 411)]


def test_an_idle_site_writes_nothing(mesh):
    world, a, b = mesh(config())
    do(a, "add", v=1)
    world.settle()
    world.run(2)
    changes = (a.db.total_changes, b.db.total_changes)
    world.run(30)
    assert (a.db.total_changes, b.db.total_changes) == changes
    assert not a.replica.has_work

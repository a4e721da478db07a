import asyncio
import random

from gateway.errors import GatewayError
from gateway.peers import link, wire
from tests.peers.network_support import converged, until, with_mesh


def snapshot_files(*nodes):
    return [file for node in nodes for file in node.folder.rglob("snapshot*")]


@with_mesh
async def test_three_nodes_exchange_records_live_and_notes_in_order(mesh):
    a, b, c = nodes = await mesh.connected("abc")
    chance = random.Random(1)
    for _ in range(100):
        for node in nodes:
            node.write(*(chance.randbytes(chance.choice([0, 150, 150, 3000])) for _ in range(3)))
        await asyncio.sleep(0.001)
    a.write(chance.randbytes(100_000), bytes(900_000))
    await converged(*nodes)
    assert [node.counts["repairs"] for node in nodes] == [0, 0, 0]

    big = chance.randbytes(500_000)
    for member, note in [(None, b"1"), (b.member.id, big), (None, b"3")]:
        a.network.tell(member, note)
    await until(lambda: (len(b.host.notes), len(c.host.notes)) == (3, 2))
    assert b.host.notes == [(a.member.id, note) for note in (b"1", big, b"3")]
    assert c.host.notes == [(a.member.id, note) for note in (b"1", b"3")]
    assert [node.network.problem for node in nodes] == [None, None, None]


@with_mesh
async def test_a_record_larger_than_the_stream_travels_once_and_the_live_path_resumes(mesh):
    a, b = await mesh.connected("ab")
    a.write(b"before", random.Random(2).randbytes(20_000_000), b"after")
    await converged(a, b)
    assert 20_000_000 < b.counts["bytes_received"] < 20_500_000

    await until(lambda: b.counts["follows"] == 2)
    repairs = b.counts["repairs"]
    a.write(b"live")
    await converged(a, b)
    assert b.counts["repairs"] == repairs


@with_mesh
async def test_nothing_more_is_fetched_without_room_and_the_last_records_survive_a_stop(mesh):
    a, b = await mesh.connected("ab")
    b.host.room = False
    chance = random.Random(3)
    a.write(*(chance.randbytes(1000) for _ in range(1000)))
    a.network.tell(None, b"written")
    await until(lambda: b.host.notes)
    await asyncio.sleep(0.3)
    assert b.host.received(a.origin) <= link.LEAST_WINDOW_BYTES // 1000
    b.host.room = True
    b.network.nudge()
    await converged(a, b)

    a.write(b"last")
    await a.network.flush()
    await a.stop()
    await converged(a, b)


@with_mesh
async def test_a_third_node_relays_an_unreachable_origin_and_its_former_runs(mesh):
    a, b, c = (mesh.add(name) for name in "abc")
    a.host.logs = {origin: [b"old %d" % n for n in range(5000)] for origin in (7, 8)}
    a.start(b)
    b.start(a, c)
    c.start(a, b)
    a.write(b"new")
    await converged(a, b, c)
    assert a.member.id not in c.host.origins

    await a.stop()
    a.origin += 1
    a.start(b)
    a.write(b"after a restart")
    await converged(a, b, c)


@with_mesh
async def test_a_record_that_never_reached_the_stream_is_repaired(mesh):
    a, b = await mesh.connected("ab")
    a.host.logs[a.origin] = [b"unpublished"]
    await converged(a, b)
    a.write(b"published")
    await converged(a, b)


@with_mesh
async def test_a_holder_that_still_has_the_records_is_preferred_to_a_snapshot(mesh):
    a, b, c = await mesh.connected("abc")
    c.host.room = False
    a.host.logs[7], a.host.trimmed[7], b.host.logs[7] = [b"1", b"2", b"3"], 2, [b"1", b"2"]
    await until(lambda: any(len(gap.holders) == 2 for gap in c.host.gaps()))
    c.host.room = True
    await converged(a, b, c)
    assert c.counts["snapshots_received"] == 0


@with_mesh
async def test_trimmed_records_come_as_a_snapshot_which_resumes_and_is_tried_again(mesh, monkeypatch):
    a, b = mesh.add("a"), mesh.add("b")
    chance = random.Random(4)
    a.host.logs[7], a.host.trimmed[7] = [chance.randbytes(500) + bytes(1500) for _ in range(1000)], 900
    (b.folder / "nats" / "incoming").mkdir(parents=True)
    (b.folder / "nats" / "incoming" / "snapshot-wal").write_text("from before a crash")
    merge, decode, lost = b.host.merge_snapshot, wire.decode, []

    is_seen = asyncio.Event()

    async def merge_once_seen(file):
        await is_seen.wait()  # success clears the problem, perhaps between two looks
        await merge(file)

    async def refuse(file):
        b.host.merge_snapshot = merge_once_seen
        raise GatewayError("not now")

    def lose_a_piece(data):
        message = decode(data)
        if isinstance(message, wire.SnapshotPiece) and message.offset > 500_000 and not lost:
            return lost.append(message)
        return message

    b.host.merge_snapshot = refuse
    monkeypatch.setattr(wire, "decode", lose_a_piece)
    monkeypatch.setattr("gateway.peers.snapshots.LEAST_PAUSE_SECONDS", 0.1)
    a.start(b)
    b.start(a)
    await until(lambda: b.network.problem == "Cannot take a snapshot from a: not now")
    is_seen.set()
    await converged(a, b)
    await until(lambda: not snapshot_files(a, b))
    assert lost
    assert (a.counts["snapshots_sent"], b.counts["snapshots_received"], b.network.problem) == (2, 1, None)
    assert b.counts["bytes_received"] < 2_000_000


@with_mesh
async def test_a_former_stream_delivers_nothing_once_its_member_has_another_origin(mesh):
    a, b = await mesh.connected("ab")
    a.write(b"in time")
    await converged(a, b)
    b.host.origin_of, b.host.gaps = lambda member: a.origin + 1, list
    a.write(b"too late")
    await a.network.flush()
    a.network.tell(None, b"flushed")
    await until(lambda: b.host.notes)
    assert b.host.logs == {a.origin: [b"in time"]}

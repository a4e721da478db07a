import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import nats
import pytest
from msgspec.structs import replace

from gateway.config.peers import Peers
from gateway.errors import GatewayError
from gateway.peers import subjects, wire
from gateway.peers.certificates import make_member
from gateway.peers.server import find_server
from gateway.peers.server_config import STREAM_ACCOUNT, listening_host, local_user
from hil.harness import wait_until
from tests.peers.network_support import Node, converged, until, with_mesh

DAEMON = """
import asyncio, pathlib, sys
from tests.peers.network_support import Mesh, until

async def main():
    mesh = Mesh(pathlib.Path(sys.argv[1]))
    a = mesh.add("a")
    a.start(mesh.add("b"))
    await until(lambda: a.counts["bytes_sent"])
    print(a.network.server.process.pid, flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


async def client_of(node, account):
    """What the node's own gateway can do in an account."""
    folder = node.folder / "nats" / "server"
    password = re.search(r'password: "(\w+)"', (folder / "server.conf").read_text())[1]
    (url,) = json.loads(next(folder.glob("*.ports")).read_text())["nats"]
    assert url.startswith("nats://127.0.0.1:")
    return await nats.connect(url, user=local_user(account), password=password, allow_reconnect=False)


def test_a_missing_server_is_explained():
    with pytest.raises(GatewayError, match="apt install nats-server"):
        find_server(Peers(server="/nowhere/nats-server"))


@pytest.mark.parametrize(
    ("configured", "address", "host"),
    [(None, "127.0.0.1", "127.0.0.1"), (None, "till.example", "0.0.0.0"), ("::1", "127.0.0.1", "::1")],
)
def test_where_the_server_listens(configured, address, host):
    assert listening_host(configured, make_member("a", address, 7422, 0)[0]) == host


@with_mesh
async def test_the_server_runs_only_with_peers_and_waits_for_its_port(mesh, caplog):
    mesh.folder /= 'a "b" $HOME \\ é'
    a, b = mesh.add("a"), mesh.add("b", address="localhost")
    a.start()
    a.write(b"alone")
    await asyncio.sleep(0.1)
    assert a.network.server.process is None

    with socket.create_server(("127.0.0.1", a.member.port)):
        a.network.set_members([b.member])
        await until(lambda: a.counts["server_faults"] >= 2)
        assert "address already in use" in a.network.problem
        assert caplog.text.count("address already in use") == 1
    b.start(a)
    b.write(b"joined")
    await converged(a, b)
    assert a.network.problem is None
    assert (a.folder / "nats").stat().st_mode & 0o077 == 0

    pid = a.network.server.process.pid
    a.network.set_members([replace(b.member, has_joined=True)])
    await asyncio.sleep(0.2)
    assert a.network.server.process.pid == pid
    a.network.set_members([])
    await until(lambda: not is_running(pid))


@with_mesh
async def test_a_server_that_outgrows_its_memory_is_replaced(mesh, monkeypatch, caplog):
    monkeypatch.setattr("gateway.peers.network.CHECK_SECONDS", 0.1)
    a, b = await mesh.connected("ab")
    pids = [each.network.server.process.pid for each in (a, b)]
    a.config.server_memory = 2**20
    await asyncio.sleep(0.3)
    assert is_running(pids[0])
    monkeypatch.setattr("gateway.peers.server.LEAST_LIFE_SECONDS", 0)
    await until(lambda: "outgrown peers.server_memory" in caplog.text)
    a.config.server_memory = 2**30
    a.write(b"from a")
    await converged(a, b)
    assert list(map(is_running, pids)) == [False, True]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@with_mesh
async def test_a_dead_or_frozen_server_is_replaced(mesh, monkeypatch, fault):
    monkeypatch.setattr("gateway.peers.network.CHECK_SECONDS", 0.2)
    monkeypatch.setattr("gateway.peers.server.STOP_SECONDS", 0.1)
    a, b = await mesh.connected("ab")
    monkeypatch.setattr("gateway.peers.connection.ANSWER_SECONDS", 1)
    pid = a.network.server.process.pid
    os.kill(pid, fault)
    if fault == signal.SIGSTOP:
        # Its other threads run on until one has taken the signal.
        await asyncio.to_thread(os.waitid, os.P_PID, pid, os.WSTOPPED)
    a.write(b"from a")
    b.write(b"from b")
    await converged(a, b)
    assert a.counts["server_faults"]
    assert not is_running(pid)

    pid = a.network.server.process.pid
    await a.stop()
    assert not is_running(pid)
    assert not (a.folder / "nats").exists()


def test_the_server_dies_with_a_killed_daemon_and_has_no_terminal(tmp_path):
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", DAEMON, tmp_path], cwd=root, stdin=pipe, stdout=pipe) as daemon:
        pid = int(daemon.stdout.readline())
        assert os.getsid(pid) == pid
        daemon.kill()
    wait_until(lambda: not is_running(pid))


@with_mesh
async def test_a_removed_member_and_a_stranger_with_a_members_login_are_locked_out(mesh, caplog, monkeypatch):
    a, b, c = await mesh.connected("abc")
    await b.stop()
    pid = a.network.server.process.pid
    a.network.set_members([b.member])
    await until(lambda: not is_running(pid))
    with monkeypatch.context() as patch:
        patch.setattr("secrets.randbelow", lambda _: b.member.id - 1)
        patch.setattr("tests.peers.network_support.free_port", lambda: b.member.port)
        stranger = Node(mesh.folder, "stranger", 9000)
    mesh.nodes.append(stranger)
    assert stranger.member.login == b.member.login
    stranger.start(a)
    for node in (a, c, stranger):
        node.write(b"private")
    await until(lambda: "TLS" in caplog.text)
    await asyncio.sleep(1.5)  # each has dialled again
    assert [list(node.host.logs) for node in (a, c, stranger)] == [[a.origin], [c.origin], [stranger.origin]]
    assert not stranger.host.origins


@with_mesh
async def test_a_peer_cannot_change_our_stream_nor_speak_or_listen_for_another(mesh):
    a, b, c = await mesh.connected("abc")
    a.write(b"genuine")
    await converged(a, b, c)
    stream, api = subjects.stream(a.origin), f"$JS.{a.member.login}.API"
    forged_note = wire.encode(wire.Note(b"forged"))
    for subject, data in [
        (f"{api}.STREAM.PURGE.{stream}", b""),
        (f"{api}.STREAM.DELETE.{stream}", b""),
        (f"$JS.API.STREAM.DELETE.{stream}", b""),
        (subjects.LOG, wire.encode(wire.Frame(a.origin, 2, 0, [b"forged"]))),
        (subjects.notes(c.member.login), forged_note),
        (subjects.ask(c.member.login), wire.encode(wire.SnapshotRequest(1, 0, 1))),
    ]:
        peer = await client_of(b, a.member.login)
        await peer.publish(subject, data, f"{subjects.answers(c.member.login)}1")
        await peer.flush()
        await peer.close()

    peer = await client_of(b, a.member.login)
    pull = b.network._followers[a.member.id]._pull_subject
    for operation in ("PURGE", "DELETE"):
        await peer.publish(pull, b'{"no_wait": true}', f"$JS.API.STREAM.{operation}.{stream}")
    for reply in (subjects.LOG, subjects.notes(c.member.login)):
        await peer.publish(pull, b'{"no_wait": true}', reply)
    overheard = await peer.subscribe(subjects.notes(c.member.login))
    await peer.flush()
    await asyncio.sleep(0.3)
    a.write(b"also genuine")
    a.network.tell(c.member.id, b"genuine")
    await converged(a, b, c)
    await until(lambda: c.host.notes)
    owner = await client_of(a, STREAM_ACCOUNT)
    state = json.loads((await owner.request(f"$JS.API.STREAM.INFO.{stream}", timeout=10)).data)["state"]
    assert (state["messages"], a.counts["server_faults"]) == (2, 0)
    assert c.host.notes == [(a.member.id, b"genuine")]
    assert overheard.pending_msgs == 0
    assert not list(a.folder.rglob("snapshot"))
    await owner.close()
    await peer.close()

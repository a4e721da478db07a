"""The clock, the disk, permissions and ports."""

import os
import pty
import select
import threading
from pathlib import Path

import pytest

from gateway.doctor import advice, disk, drains, examine
from gateway.doctor.clock import judge_clock
from gateway.doctor.disk import judge_filesystem, judge_sync, mount_of
from gateway.times import DAY, parse_time
from hil.mosquitto import Mosquitto
from tests.doctor.support import (
    NOBODY,
    STREAM,
    expect,
    findings_as_nobody,
    findings_of,
    self_signed,
    write_site,
)

NOW = parse_time("2026-05-01T12:00:00Z")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it changes users")


@pytest.mark.parametrize(
    ("now", "synchronised", "newest", "state", "words"),
    [
        (NOW, True, NOW - DAY, "ok", "2026-05-01T12:00:00Z, and is synchronised"),
        (NOW, None, None, "ok", "does not say"),
        (NOW, False, None, "warning", "not synchronised"),
        (DAY, False, NOW, "problem", "not set: it shows 1970-01-02"),
        (NOW, False, NOW + DAY, "problem", "as late as 2026-05-02T12:00:00Z"),
        (NOW, True, NOW + DAY, "warning", "as late as 2026-05-02T12:00:00Z"),
    ],
)
def test_the_clock(now, synchronised, newest, state, words):
    expect(judge_clock(now, synchronised, newest), state, words)


def test_the_innermost_and_latest_mount_counts():
    mounts = "/dev/a / ext4 rw\n/dev/b /my\\040data xfs rw\nnas:/x /my\\040data nfs4 rw\ntmpfs /my tmpfs rw\n"
    assert mount_of(Path("/my data/site"), mounts) == ("nas:/x", "nfs4")
    assert mount_of(Path("/mystery"), mounts) == ("/dev/a", "ext4")
    states = {kind: judge_filesystem(kind).state for kind in ("ext4", "nfs4", "tmpfs", "vfat", "overlay")}
    assert states == {"ext4": "ok", "nfs4": "problem", "tmpfs": "problem", "vfat": "warning", "overlay": "warning"}


def test_advice_on_commit_interval_ends_once_it_is_taken():
    expect(judge_sync(900, 1_000, "/dev/sda1"), "ok", "0.90 ms")
    expect(judge_sync(42_000, 1_000, "/dev/sda1"), "warning", "42.00 ms", 'commit_interval = "90ms"')
    expect(judge_sync(42_000, 90_000, "/dev/sda1"), "ok", "commit_interval is 90ms")
    expect(judge_sync(5_000, 1_000, "/dev/mmcblk0p2"), "warning", "SD card", 'commit_interval = "100ms"')
    expect(judge_sync(5_000, 100_000, "/dev/mmcblk0p2"), "ok", "5.00 ms")


def test_a_new_site_is_left_as_it_was(tmp_path):
    found = findings_of(write_site(tmp_path, STREAM + '[drains.lake]\nfrom = "s"\nurl = "file://lake"'))
    expect(found["gateway process"], "warning", "not running", "gateway run -c")
    expect(found["disk data_dir"], "ok", "will be made")
    expect(found["drain lake"], "ok", f"can write to {tmp_path}/lake")
    assert found["disk sync"].finding.startswith("a sync takes")
    assert [each.name for each in tmp_path.iterdir()] == ["gateway.toml"]


def test_space_is_held_against_the_reserve_and_the_budget(tmp_path):
    found = findings_of(write_site(tmp_path, 'disk.reserve = "900TB"'))
    expect(found["disk space"], "problem", "the disk is full", "lower `disk.reserve`")
    found = findings_of(write_site(tmp_path, 'disk.reserve = "1kB"\ndisk.budget = "900TB"'))
    expect(found["disk space"], "warning", "the disk can give only", "Lower `disk.budget`")


def test_a_lost_database_is_found(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/gateway.id").write_text("x")
    expect(findings_of(write_site(tmp_path))["disk database"], "problem", "it is missing", "gateway restore")


def test_a_check_that_hangs_is_given_up(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(examine, "SECONDS_FOR_CHECKS", 0.1)
    monkeypatch.setattr(disk, "_time_syncs", lambda _: release.wait())
    try:
        expect(findings_of(write_site(tmp_path))["disk sync"], "problem", "did not end within 0.1 s")
    finally:
        release.set()


def test_a_serial_port_is_never_opened(tmp_path):
    master, slave = pty.openpty()
    port = os.ttyname(slave)
    os.close(slave)
    sources = f"""
        sources.scale = {{ kind = "serial", port = "{port}" }}
        sources.gone = {{ kind = "modbus", port = "ttyGone" }}
        sources.file = {{ kind = "serial", port = "gateway.toml" }}
    """
    # Edge-triggered, it tells of each time that the other end is closed.
    with os.fdopen(master), select.epoll() as closings:
        closings.register(master, select.EPOLLIN | select.EPOLLET)
        closings.poll(0)
        found = findings_of(write_site(tmp_path, sources))
        assert closings.poll(0) == []
        os.close(os.open(port, os.O_RDWR | os.O_NOCTTY))
        assert closings.poll(30) != []
    expect(found["port sources.scale"], "ok", f"can read and write {port}")
    expect(found["port sources.gone"], "problem", "there is no", "Plug the device in")
    expect(found["port sources.file"], "problem", "not a serial device")


def test_the_program_that_has_a_port_is_named(tmp_path):
    with Mosquitto(tmp_path / "broker") as broker:
        found = findings_of(write_site(tmp_path, ports=f"mqtt.port = {broker.port}\nhttp.port = {broker.port}"))
    taken = f"127.0.0.1:{broker.port} is taken by mosquitto (process {broker.process.pid})"
    expect(found["port mqtt"], "problem", taken, f'url = "mqtt://127.0.0.1:{broker.port}"')
    assert "under [mqtt], or stop" in found["port mqtt"].fix
    expect(found["port http"], "problem", "MQTT is set to port")


@as_root
def test_permissions_are_those_of_the_current_user(open_folder):
    master, slave = pty.openpty()
    self_signed(open_folder, "own")
    for name in ("data", "lake"):
        (open_folder / name).mkdir()
    for name in ("data/token", "password"):
        (open_folder / name).touch(0o600)
    (open_folder / "own.key").chmod(0o600)
    os.chown(open_folder / "data", NOBODY, NOBODY)
    os.fchown(slave, 0, 20)
    os.fchmod(slave, 0o660)
    with os.fdopen(master), os.fdopen(slave), Mosquitto(open_folder / "broker") as broker:
        config = f"""
            mqtt.port = {broker.port}
            http = {{ port = 977, tls = {{ cert = "own.pem", key = "own.key" }} }}
            sources.scale = {{ kind = "serial", port = "{os.ttyname(slave)}" }}
            drains.lake = {{ from = "s", url = "file://lake" }}
            [drains.up]
            from = "s"
            url = "mqtt://127.0.0.1:{broker.port}"
            username = "u"
            password_file = "password"
        """
        file = write_site(open_folder, config + STREAM, ports="")
        found = findings_as_nobody(file)
        for_root = findings_of(file)
    expect(found["disk data_dir"], "problem", "files of root, which nobody cannot write to: token", "chown -R nobody")
    assert for_root["disk data_dir"] == found["disk data_dir"]
    expect(found["port sources.scale"], "problem", "(root:dialout, rw-rw----)", "`sudo usermod -aG dialout nobody`")
    expect(found["port mqtt"], "problem", "taken by a program of the user root", "sudo ss -ltnp")
    expect(found["certificate http.tls.cert"], "problem", f"nobody cannot read {open_folder}/own.key", "chmod g+r")
    expect(found["drain lake"], "problem", "nobody cannot write to", "chown nobody")
    expect(found["drain up"], "problem", f"nobody cannot read {open_folder}/password", "chmod g+r")
    if int(Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").read_text()) > 977:
        expect(found["port http"], "problem", "below 1024", "Set `http.port` to 1024 or above")


def test_on_the_packaged_site_a_folder_drain_must_be_let_out(tmp_path, monkeypatch):
    config = """
        drains.outside = { from = "s", url = "file://usb/lake" }
        drains.inside = { from = "s", url = "file://data/old/lake" }
    """
    file = write_site(tmp_path, config + STREAM)
    assert "systemctl" not in findings_of(file)["drain outside"].fix
    monkeypatch.setattr(advice, "PACKAGED_FOLDER", tmp_path)
    monkeypatch.setattr(drains, "UNIT_OVERRIDES", tmp_path)
    monkeypatch.setattr(drains, "_OPEN_TO_THE_SERVICE", ())
    found = findings_of(file)
    expect(found["drain outside"], "problem", "there is no folder", f"add ReadWritePaths={tmp_path}/usb/lake")
    assert "ReadWritePaths" not in found["drain inside"].fix
    assert "systemctl start edge-gateway" in found["gateway process"].fix
    (tmp_path / "usb").mkdir()
    expect(findings_of(file)["drain outside"], "warning", "sandbox cannot", "systemctl edit edge-gateway")
    (tmp_path / "override.conf").write_text(f"[Service]\nReadWritePaths={tmp_path}/usb")
    expect(findings_of(file)["drain outside"], "ok", "can write")

"""What a pseudo-terminal cannot show."""

import asyncio
import random
import sqlite3
from collections import Counter
from types import SimpleNamespace

import pytest

from gateway.config.serial import SerialSource
from gateway.core.log import Effects, Instant, Message, Publication
from gateway.sources.serial import commands, finder, wire
from gateway.sources.serial.splitter import LineSplitter
from gateway.store.migrations import migrate


@pytest.mark.parametrize("terminator", [None, b"\n", b"\r\n", b"<>"])
@pytest.mark.parametrize("seed", range(5))
def test_no_piece_passes_for_a_line_however_bytes_are_cut_or_lost(terminator, seed):
    rng, splitter, found = random.Random(seed), LineSplitter(terminator, 30), []
    sent = [b"%d=%s" % (n, b"7" * rng.randrange(40)) for n in range(1_000)]
    data = b"".join(line + (terminator or rng.choice([b"\r", b"\n", b"\r\n"])) for line in sent)
    while data:
        size = rng.choice([1, 1, 7, 200])
        found += splitter.interrupt("lost") if rng.random() < 0.05 else splitter.feed(data[:size])
        data = data[size:]
    whole = [line.text for line in found if not line.fault]
    assert len(whole) > 400
    assert whole == [line for line in sent if line in set(whole)]


@pytest.mark.parametrize(("serial_number", "socket_after"), [("A1", "1-3"), (None, "1-2")])
def test_a_usb_adapter_is_followed_when_another_takes_its_name(tmp_path, monkeypatch, serial_number, socket_after):
    def adapter(name, number, socket):
        (tmp_path / name).touch()
        return SimpleNamespace(device=str(tmp_path / name), vid=1, pid=2, serial_number=number, location=socket)

    ports = [adapter("ttyUSB0", serial_number, "1-2")]
    monkeypatch.setattr(finder, "comports", lambda: ports)
    own = finder.Finder(str(tmp_path / "ttyUSB0"))
    own.opened(own.find())
    ports[:] = [adapter("ttyUSB0", serial_number and "B2", "1-4"), adapter("ttyUSB1", serial_number, socket_after)]
    assert own.find() == str(tmp_path / "ttyUSB1")


def test_bytes_around_an_overrun_are_not_used(plug, monkeypatch):
    overruns, device = [0], plug()
    monkeypatch.setattr(wire.Wire, "_count_overruns", lambda _: overruns[0])

    async def play():
        events = asyncio.Queue()
        with wire.open_port(str(device.link), SerialSource(kind="serial", port="x")) as port:
            own, seen = wire.Wire(port, events.put_nowait, lambda: events.put_nowait("overrun")), []
            for data, count in ((b"a", 0), (b"b", 1), (b"c", 1)):
                overruns[0] = count
                device.write(data)
                seen.append(await events.get())
            own.close("done")
        return seen

    assert asyncio.run(play()) == [b"a", "overrun", b"c"]


def test_commands_are_bounded_and_none_outlives_the_boxs_restart(monkeypatch):
    db, counts = sqlite3.connect(":memory:", isolation_level=None), Counter()
    migrate(db)
    messages = [Message(b"stop", b"", expires=10**9)] * 3
    queue = commands.Commands("motor", db, 2, counts)
    queue.write(db, Effects(Instant(0, 0), publications=[Publication("motor", [1, 2, 3], messages)]), 0)
    assert queue.next() is None
    queue.committed()
    assert (len(queue), counts["commands_dropped"]) == (2, 1)
    assert commands.Commands("motor", db, 2, counts).next() == queue.next()
    monkeypatch.setattr(commands, "_boot", lambda: "another")
    assert (commands.Commands("motor", db, 2, counts).next(), counts["commands_expired"]) == (None, 2)


@pytest.fixture
def usb(tmp_path, monkeypatch):
    """Takes the adapters that are plugged in, each as its name, serial number and socket."""
    ports = []
    monkeypatch.setattr(finder, "comports", lambda: ports)

    def plug_in(*adapters):
        for old in ports:
            (tmp_path / old.device).unlink()
        ports[:] = [
            SimpleNamespace(device=str(tmp_path / name), vid=3, pid=4, serial_number=number, location=socket)
            for name, number, socket in adapters
        ]
        for new in ports:
            (tmp_path / new.device).touch()

    return plug_in


def opened(path):
    own = finder.Finder(str(path))
    own.opened(own.find())
    return own


def test_a_source_does_not_take_anothers_adapter_but_takes_a_new_one(tmp_path, usb):
    usb(("ttyUSB0", "C1", "1-1"), ("ttyUSB1", "C2", "1-2"))
    one, other = opened(tmp_path / "ttyUSB0"), opened(tmp_path / "ttyUSB1")
    usb(("ttyUSB0", "C2", "1-2"))
    with pytest.raises(finder.NotFound, match="another source"):
        one.find()
    assert other.find() == str(tmp_path / "ttyUSB0")
    usb(("ttyUSB0", "C3", "1-1"))
    assert one.find() == str(tmp_path / "ttyUSB0")


def test_adapters_that_share_a_serial_number_are_told_apart_by_their_sockets(tmp_path, usb):
    usb(("ttyUSB0", "0001", "1-1"), ("ttyUSB1", "0001", "1-2"))
    own = opened(tmp_path / "ttyUSB0")
    usb(("ttyUSB1", "0001", "1-2"))
    with pytest.raises(finder.NotFound):
        own.find()
    usb(("ttyUSB1", "0001", "1-2"), ("ttyUSB2", "0001", "1-1"))
    assert own.find() == str(tmp_path / "ttyUSB2")


def test_a_link_is_believed_over_the_adapter_that_it_once_led_to(tmp_path, usb):
    usb(("ttyUSB0", "D1", "1-1"))
    (link := tmp_path / "by-path").symlink_to(tmp_path / "ttyUSB0")
    own = opened(link)
    usb(("ttyUSB0", "D2", "1-1"), ("ttyUSB1", "D1", "1-2"))
    assert own.find() == str(link)


def test_ports_of_one_adapter_that_look_alike_go_by_their_names(tmp_path, usb):
    usb(("ttyUSB0", "E1", "1-1"), ("ttyUSB1", "E1", "1-1"))
    both = [opened(tmp_path / name) for name in ("ttyUSB0", "ttyUSB1")]
    assert [each.find() for each in both] == [str(tmp_path / "ttyUSB0"), str(tmp_path / "ttyUSB1")]

"""Each side plays its part in firmware-bridge/vectors.json, byte for byte."""

import itertools
import json
from types import SimpleNamespace

import pytest

from gateway.bridge.boots import Boots
from gateway.bridge.commands import Order
from gateway.bridge.frames import FrameReader, encode_frame
from gateway.bridge.messages import ENTRY, Outcome
from gateway.bridge.session import Session
from tests.bridge.device import LIBRARY

VECTORS = json.loads((LIBRARY / "vectors.json").read_text())
DELIVERIES = ["whole", "byte by byte", "as a later version would send it"]


def pieces(step, delivery):
    wire = bytes.fromhex(step["wire"])
    if delivery == "whole":
        return [wire]
    if delivery == "byte by byte":
        return [wire[at : at + 1] for at in range(len(wire))]
    frames = [bytes.fromhex(frame) for frame in step["frames"]]
    grown = [frame if frame[0] in (ENTRY, 0x03, 0x85) else frame + b"more\0" for frame in frames]
    return [encode_frame(frame) for frame in [b"\x7e" + bytes(20), b"\xfe" + bytes(20), *grown]]


def test_frames_are_encoded_and_decoded_as_written():
    for step in VECTORS["steps"]:
        frames = [bytes.fromhex(frame) for frame in step["frames"]]
        assert b"".join(map(encode_frame, frames)).hex() == step["wire"]
        assert FrameReader().feed(bytes.fromhex(step["wire"]) + b"\x05ab") == frames


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_the_library_plays_the_device(device, delivery):
    device.boot(ring=1024, tx=400)
    for step in VECTORS["steps"]:
        if step["from"] == "gateway":
            for piece in pieces(step, delivery):
                device.step(step["ms"], piece, budget=-1)
            continue
        device.ask(f"tick {step['ms']}")
        for reading in step.get("record", ()):
            device.ask(f"record {reading}")
        assert device.step(step["ms"]).hex() == step["wire"], step["about"]
    assert device.ran == [b"now"]


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_the_session_plays_the_gateway(delivery):
    tokens = itertools.count(1)
    session = Session(Boots(SimpleNamespace(randint=lambda *_: VECTORS["boot"], getrandbits=lambda _: next(tokens))))
    session.wall_offset, notes = VECTORS["wall_at_zero_us"], []
    for step in VECTORS["steps"]:
        now = step["ms"] * 1_000
        if step["from"] == "device":
            for piece in () if step.get("lost") else pieces(step, delivery):
                session.receive(piece, now)
            assert [json.loads(payload) for _, payload, _ in session.inbox.readings] == step.get("readings", [])
            continue
        if step.get("commit"):
            notes += session.inbox.notes
            session.stored(session.take())
        if order := step.get("command"):
            name, payload = order["name"].encode(), order["payload"].encode()
            session.commands.waiting.append(Order(1, order["token"], name, payload, order["deadline_ms"] * 1_000))
        assert session.outgoing(now).hex() == step["wire"], step["about"]
    assert [(note.what, note.seq, note.entries) for note in notes] == [("boot", 0, 1), ("invalid", 3, 1)]
    assert [outcome for _, outcome in session.commands.finished] == [Outcome.DONE]

"""Payloads are encoded here by hand, so that the gateway's own schema is checked too."""

import struct

import pytest

from gateway.core.log import Instant
from gateway.waveforms.samples import as_list
from hil.harness import wait_until
from tests.core.bench import SECOND, T0
from tests.formats.support import on_topics, publish, rows, stream
from tests.sources.conftest import device, mosquitto
from tests.sources.support import connected

__all__ = ["device", "mosquitto"]

SITE = stream('format = "sparkplug"', 't = "int"')
WATCHED = SITE + '\nonline = { type = "bool", path = "_online" }'
BIRTH = bytes.fromhex("0880d0eab6b73312090a01741007200250051800")
NUMBERS = {"name": 1, "alias": 2, "time": 3, "type": 4, "null": 7, "int": 10, "long": 11, "float": 12, "bool": 14}
NUMBERS |= {"text": 15, "bytes": 16, "template": 18}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def tagged(number, value):
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def metrics(*each):
    return b"".join(tagged(2, b"".join(tagged(NUMBERS[key], value) for key, value in one.items())) for one in each)


def message(kind, seq, *each, sender="n"):
    return f"spBv1.0/g/{kind}/{sender}", tagged(1, T0 // 1_000) + metrics(*each) + (
        b"" if seq is None else tagged(3, seq)
    )


def birth(alias=7, seq=0, session=1):
    return message(
        "NBIRTH", seq, {"name": "bdSeq", "type": 8, "long": session}, {"name": "t", "alias": alias, "type": 2}
    )


def data(seq, value, alias=7):
    return message("NDATA", seq, {"alias": alias, "int": value})


def values(gateway):
    return gateway.column("SELECT t FROM s WHERE t NOT NULL")


def requests(effects):
    return [each.topic.decode() for each in effects.messages(None)]


@pytest.mark.parametrize("payload", ["08e8d7eab6b7331208100750d8ffffff0f1801", "08e8d7eab6b7331206100750d8ff031801"])
def test_a_negative_int16_in_either_width(bench, payload):
    gateway = bench(SITE)
    effects = publish(gateway, ("spBv1.0/g/NBIRTH/n", BIRTH), ("spBv1.0/g/NDATA/n", bytes.fromhex(payload)))
    assert rows(gateway) == [("g", "n", None, 5), ("g", "n", None, -40)]
    assert (gateway.column("SELECT _time FROM s"), requests(effects)) == ([T0, T0 + SECOND], [])


def test_types_templates_and_times(bench):
    fields = 'l = "int"; u = "int"; f = "float"; s = "text"; w = "floats"; m = { type = "bool", path = "Motor 1/On" }'
    gateway = bench(stream('format = "sparkplug"\ntopic = "spBv1.0/g/+/n/d"', fields))
    own = [
        {"name": "l", "type": 4, "long": 2**64 - 3},
        {"name": "u", "type": 7, "int": 2**32 - 1},
        {"name": "f", "type": 9, "float": 0.1},
        {"name": "s", "type": 12, "text": "é"},
        {"name": "w", "type": 23, "bytes": struct.pack("<2h", -1, 2)},
        {"name": "Motor 1", "alias": 1, "type": 19, "template": metrics({"name": "On", "type": 11, "bool": 1})},
    ]
    later = [
        {"alias": 1, "template": metrics({"name": "On", "bool": 0})},
        {"name": "l", "null": 1, "time": 1767225000000},
    ]
    publish(gateway, birth(), message("DBIRTH", 1, *own, sender="n/d"), message("DDATA", 2, *later, sender="n/d"))
    first, *rest = rows(gateway)
    assert (*first[:4], as_list(first[4]), first[5]) == (-3, 2**32 - 1, 0.1, "é", [-1, 2], 1)
    assert rest == [(None,) * 5 + (0,), (None,) * 6]
    assert gateway.column("SELECT _time FROM s") == [T0, T0, T0 - 600 * SECOND]


def test_a_row_for_each_metric(bench):
    gateway = bench(stream('format = "sparkplug"\npivot = false', 'name = "text"; value = "int"'))
    publish(gateway, birth(), data(1, 4))
    assert [row[3:] for row in rows(gateway)] == [("t", None), ("t", 4)]


def test_data_before_any_birth_is_kept_and_asks_for_one_now_and_then(bench):
    gateway = bench(SITE)
    assert requests(publish(gateway, data(5, 1), data(6, 2))) == ["spBv1.0/g/NCMD/n"]
    assert requests(publish(gateway, data(7, 3))) == []
    gateway.wait(5)
    assert requests(publish(gateway, data(8, 4))) == ["spBv1.0/g/NCMD/n"]
    assert gateway.reasons() == ["no birth has said what alias 7 stands for"] * 4
    publish(gateway, birth())
    assert requests(publish(gateway, data(5, 1), is_retry=True, arrived=T0)) == []
    assert (requests(publish(gateway, data(1, 9))), values(gateway)) == ([], [1, 9])


def test_seq_wraps_and_a_gap_asks_for_a_birth(bench):
    gateway = bench(SITE)
    assert requests(publish(gateway, birth(seq=254), data(255, 1), data(0, 2))) == []
    assert (requests(publish(gateway, data(2, 3))), values(gateway)) == (["spBv1.0/g/NCMD/n"], [1, 2, 3])


@pytest.mark.parametrize(("seq", "expected"), [(2, [1, 2]), (9, [1])])
def test_aliases_outlive_a_restart_only_if_nothing_was_missed(bench, seq, expected):
    gateway = bench(SITE)
    publish(gateway, birth(), data(1, 1))
    gateway.restart()
    assert (bool(requests(publish(gateway, data(seq, 2)))), values(gateway)) == (seq != 2, expected)


def test_a_failed_commit_takes_back_a_birth(bench):
    gateway = bench(SITE)
    publish(gateway, birth(alias=7))
    batch = [data(1, 1), birth(alias=8), data(1, 2, alias=8), data(2, 3, alias=7)]
    gateway.engine.begin(on_topics(gateway, *batch), Instant(T0, 0))
    gateway.engine.roll_back()
    assert requests(publish(gateway, *batch)) == ["spBv1.0/g/NCMD/n"]
    assert (values(gateway), len(gateway.reasons())) == ([1, 2], 1)


def test_deaths(bench):
    gateway = bench(WATCHED)
    born = [birth(session=2), message("DBIRTH", 1, sender="n/a"), message("DBIRTH", 2, sender="n/b")]
    stale, own = (message("NDEATH", None, {"name": "bdSeq", "type": 8, "long": session}) for session in (1, 2))
    publish(gateway, *born, stale, message("DDEATH", 3, sender="n/a"), own, data(4, 1))
    assert gateway.rows("SELECT device, online FROM s") == [
        (None, 1),
        ("a", 1),
        ("b", 1),
        ("a", 0),
        (None, 0),
        ("b", 0),
    ]
    assert len(gateway.reasons()) == 1
    assert gateway.rows("SELECT * FROM _sparkplug_births") == gateway.rows("SELECT * FROM _sparkplug_nodes") == []


def test_a_narrow_topic_still_learns_from_births_and_reads_no_commands(bench):
    gateway = bench(stream('format = "sparkplug"\ntopic = "spBv1.0/g/NDATA/{node}"\nrebirth = false', 't = "int"'))
    command = message("NCMD", None, {"name": "t", "type": 2, "int": 9})
    effects = publish(gateway, ("spBv1.0/g/NBIRTH/n", BIRTH), command, data(5, 1), ("spBv1.0/STATE/host", b"{}"))
    assert (rows(gateway), gateway.reasons(), requests(effects)) == ([("n", 1)], [], [])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (("spBv1.0/g/NDATA/n", b'{"t": 1}'), "not a Sparkplug B payload"),
        (message("NDATA", 1, {"name": "t", "int": 65_496}), "whether `t` is signed"),
        (message("NBIRTH", 0, {"name": "a", "alias": 1}, {"name": "b", "alias": 1}), "two metrics one alias"),
        (message("NBIRTH", 0, *({"name": f"m{n}"} for n in range(50))), "limits.births_size"),
        (message("NDATA", 1, {"name": b"\xff"}), "not UTF-8"),
    ],
)
def test_what_cannot_be_read(bench, bad, reason):
    gateway = bench('limits.births_size = "10kB"\n' + SITE)
    publish(gateway, bad)
    assert [reason in found for found in gateway.reasons()] == [True], gateway.reasons()


@pytest.mark.parametrize("through_a_source", [False, True])
def test_a_node_is_asked_for_its_birth_over_mqtt(start, mosquitto, device, through_a_source):
    if through_a_source:
        port = mosquitto().port
        source = f'\n[sources.plant]\nkind = "mqtt"\nurl = "mqtt://127.0.0.1:{port}"'
        gateway = connected(start(WATCHED.replace("\n", '\nsource = "plant"\n', 1) + source))
    else:
        gateway = start(WATCHED)
        port = gateway.mqtt_port
    node = device(port, subscribe="spBv1.0/g/NCMD/n")
    node.client.publish(*data(40, 1))
    (request,) = wait_until(lambda: node.messages, "the request")
    assert (request.qos, request.retain) == (0, False)
    assert tagged(1, "Node Control/Rebirth") in request.payload
    assert request.payload.endswith(tagged(4, 11) + tagged(14, 1))
    for each in (birth(), data(1, 2), message("NDEATH", None, {"name": "bdSeq", "type": 8, "long": 1})):
        node.client.publish(*each)
    wait_until(lambda: gateway.sql("SELECT t, online FROM s") == [(None, True), (2, True), (None, False)], "three rows")


def test_after_a_gap_it_asks_until_a_birth_comes(bench):
    gateway = bench(SITE)
    assert requests(publish(gateway, birth(), data(5, 1))) == ["spBv1.0/g/NCMD/n"]
    gateway.wait(5)
    assert requests(publish(gateway, data(6, 2))) == ["spBv1.0/g/NCMD/n"]
    gateway.wait(5)
    assert requests(publish(gateway, birth(), data(1, 3))) == []


def test_ignored_topics_leave_no_gap_in_seq_and_their_nodes_are_not_asked(bench):
    gateway = bench(stream('format = "sparkplug"\nignore = ["spBv1.0/g/+/n/d", "spBv1.0/g/+/other/#"]', 't = "int"'))
    own = {"name": "t", "type": 2, "int": 9}
    ignored = [message("DBIRTH", 1, own, sender="n/d"), message("NDATA", 8, own, sender="other")]
    effects = publish(gateway, birth(), *ignored, ("spBv1.0/g/NDATA/other", b"{noise"), data(2, 1))
    assert (values(gateway), requests(effects), gateway.reasons()) == ([1], [], [])


@pytest.mark.parametrize("odd", [{"type": 12, "text": b"\xb0C"}, {"type": 2, "int": 1, "time": 2**64 - 1}, {"int": 1}])
def test_an_odd_metric_that_is_no_field_costs_nothing(bench, odd):
    gateway = bench(SITE)
    born = message("NBIRTH", 0, {"name": "t", "alias": 7, "type": 2, "int": 5}, {"name": "odd"} | odd)
    publish(gateway, born, data(1, 6))
    assert (values(gateway), gateway.reasons()) == ([5, 6], [])


def test_match_may_name_a_metric_that_is_no_field(bench):
    gateway = bench(stream('format = "sparkplug"\nmatch = { Mode = "auto" }', 't = "int"'))
    auto, manual = ({"name": "Mode", "type": 12, "text": mode} for mode in ("auto", "manual"))
    sent = [[auto, {"alias": 7, "int": 1}], [manual, {"alias": 7, "int": 2}], [auto]]
    publish(gateway, birth(), *(message("NDATA", seq, *each) for seq, each in enumerate(sent, 1)))
    assert gateway.column("SELECT t FROM s") == [1]

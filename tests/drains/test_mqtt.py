import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gateway.drains.destination import Outage
from gateway.drains.destinations import mqtt_session
from gateway.errors import ConfigError
from hil.mosquitto import Mosquitto
from hil.proxy import Proxy
from tests.certificates import make_certificates
from tests.drains.parcels import notes, parcel
from tests.drains.receiver import decode
from tests.drains.upstreams import heard
from tests.sources.scripted import PINGREQ, PUBLISH, ScriptedBroker
from tests.sources.support import Device

LARGE = "x" * 100_000


class Site:
    """A Mosquitto behind a proxy, and a subscriber to all of it."""

    def __init__(self, stack, folder, settings):
        self.broker = stack.enter_context(Mosquitto(folder, settings))
        self.proxy = stack.enter_context(Proxy(self.broker.port))
        self._device = Device(self.broker.port, "#")
        stack.callback(self._device.close)

    def keys(self, **more):
        return {"url": f"mqtt://127.0.0.1:{self.proxy.port}", **more}

    def messages(self):
        return heard(self._device, "mark")

    def notes(self):
        return [row["note"] for message in self.messages() for row in decode(message.payload)]


@pytest.fixture
def broker(tmp_path):
    with ExitStack() as stack:
        yield lambda settings="": Site(stack, tmp_path / "broker", settings)


@pytest.fixture
def scripted():
    """A broker that the test plays, and a thread on which to send to it."""
    played = ScriptedBroker()
    played.keys = {"url": f"mqtt://127.0.0.1:{played.port}", "timeout": "5s"}
    with ThreadPoolExecutor(1) as pool:
        played.submit = pool.submit
        yield played
        played.close()


def welcome(scripted, properties=b""):
    level = scripted.accept()
    scripted.send(0x20, b"\0\0" + (bytes([len(properties)]) + properties if level == 5 else b""))
    return level


def acknowledge(scripted, code=b""):
    body = scripted.expect(PUBLISH)[1]
    at = 2 + int.from_bytes(body[:2])
    scripted.send(0x40, body[at : at + 2] + code)


@pytest.mark.parametrize("version", ["5", "3.1.1"])
@pytest.mark.parametrize(
    ("shape", "compression", "count"), [("object", "none", 3), ("array", "gzip", 1), ("lines", "none", 1)]
)
def test_formats(broker, courier, shape, compression, count, version):
    site = broker()
    courier(site.keys(format=shape, compression=compression, version=version)).send(notes("a", "b", "c"))
    assert [(each.topic, each.qos) for each in site.messages()] == [("site-7/readings", 1)] * count
    assert site.notes() == ["a", "b", "c"]
    assert (site.messages()[0].payload[0] == 0x1F) == (compression == "gzip")
    assert f"as drain-site-7-up (p{5 if version == '5' else 2}, c1," in site.broker.log


def test_any_value_can_stand_in_the_topic(broker, courier):
    site = broker()
    levels = {"a": "a", "a/+#%": "a%2F%2B%23%25", None: "%00", "$SYS": "%24SYS", "\0": "%00", "é" * 999: "é" * 200}
    sender = courier(site.keys(topic="{Note}"))
    assert sender.send(notes(*levels)) == []
    sender.close()
    courier(site.keys(topic="{from}/{ok}/{n}/{absent}")).send(parcel({"ok": "bool", "n": "int"}, [(1, 1), (0, None)]))
    assert [each.topic for each in site.messages()] == [*levels.values(), "readings/true/1/", "readings/false//"]


def test_rows_are_grouped_by_topic(broker, courier):
    site = broker()
    courier(site.keys(topic="{note}", format="array")).send(notes(*"abab"))
    groups = [(each.topic, [row["_seq"] for row in decode(each.payload)]) for each in site.messages()]
    assert groups == [("a", [1, 3]), ("b", [2, 4])]


@pytest.mark.parametrize("shape", ["object", "array"])
@pytest.mark.parametrize(
    ("limit", "more", "words"),
    [
        ("max_packet_size 16000", {}, "limit is 16,000"),
        ("max_packet_size 16000", {"version": "3.1.1"}, "hangs up"),
        ("message_size_limit 16000", {}, "too large"),
        ("message_size_limit 16000", {"version": "3.1.1", "message_size": "16kB"}, "message_size"),
    ],
)
def test_a_large_row_between_two_small_ones(broker, courier, limit, more, words, shape):
    site = broker(limit)
    (refusal,) = courier(site.keys(format=shape, **more)).send(notes("a", LARGE, "b"))
    assert site.notes() == ["a", "b"] and refusal.row[-1] == LARGE and words in refusal.reason


def test_groups_shrink_to_a_limit_that_is_not_stated(broker, courier):
    site, texts = broker("max_packet_size 16000"), [f"{n:0900}" for n in range(100)]
    sender = courier(site.keys(format="array", version="3.1.1"))
    assert sender.send(notes(*texts)) == []
    connections = site.proxy.connections
    assert sender.send(notes(*texts, after=100)) == []
    assert site.notes() == texts * 2 and site.proxy.connections == connections


def test_a_run_of_large_rows_needs_one_trial(broker, courier):
    site = broker("max_packet_size 16000")
    sender = courier(site.keys(version="3.1.1"))
    sender.send(notes("a"))
    assert len(sender.send(notes(*["x" * 20_000] * 12, after=10))) == 12
    assert site.proxy.connections <= 11 + 12


@pytest.mark.parametrize("most", [50_000, 100_100])
def test_a_link_that_never_lasts_for_a_large_row_does_not_cost_it(broker, courier, most):
    site = broker()
    sender, site.proxy.most_per_connection = courier(site.keys(version="3.1.1")), most
    for _ in range(3):
        with pytest.raises(Outage):
            sender.send(notes("a", LARGE, "b"))
    site.proxy.behave()
    assert sender.send(notes("a", LARGE, "b")) == []
    assert site.notes()[-3:] == ["a", LARGE, "b"]


def test_a_link_that_fails_at_random_does_not_cost_a_large_row(broker, courier):
    site = broker()
    sender = courier(site.keys(version="3.1.1"))
    for seed in range(20):
        site.proxy.misbehave(seed, mean_bytes=20_000)
        assert sender.deliver(notes("x" * (20_000 + seed), after=seed * 10), tries=100) == []
    assert len(set(site.notes())) == 20 and site.proxy.faults["cuts"] > 5


def test_a_forbidden_topic_is_an_outage_that_names_it(broker, courier, tmp_path):
    (tmp_path / "acl").write_text("topic read #\ntopic write mark\n")
    site = broker(f"acl_file {tmp_path}/acl")
    with pytest.raises(Outage, match="'site-7/readings': Not authorized"):
        courier(site.keys()).send(notes("a"))


def test_a_broker_that_confirms_nothing_is_an_outage(broker, courier):
    with pytest.raises(Outage, match="only QoS 0"):
        courier(broker("max_qos 0").keys()).send(notes("a"))


def test_tls_with_a_client_certificate(courier, tmp_path):
    make_certificates(tmp_path, ["edge"])
    tls = f"cafile {tmp_path}/ca.pem\ncertfile {tmp_path}/server.pem\nkeyfile {tmp_path}/server.key"
    files = {"ca": tmp_path / "ca.pem", "cert": tmp_path / "edge.pem", "key": tmp_path / "edge.key"}
    with Mosquitto(tmp_path / "broker", f"{tls}\nrequire_certificate true") as broker, ExitStack() as stack:
        device, url = Device(broker.port, "#", tls=files.values()), f"mqtts://127.0.0.1:{broker.port}"
        stack.callback(device.close)
        courier({"url": url, **files}).send(notes(LARGE))
        assert [decode(each.payload)[0]["note"] for each in heard(device, "mark")] == [LARGE]
        with pytest.raises(Outage, match="not trusted"):
            courier({"url": url}).send(notes("a"))


def test_the_two_lanes_do_not_take_each_others_session(broker, courier):
    site = broker()
    lanes = [courier(site.keys(client_id="edge"), is_urgent=is_urgent) for is_urgent in (False, True)]
    for after, lane in enumerate(lanes * 2):
        lane.send(notes("a", after=after))
    assert site.proxy.connections == 2 and "as edge-first " in site.broker.log


def test_a_connection_that_died_silently_while_idle_is_replaced(broker, courier, monkeypatch):
    monkeypatch.setattr(mqtt_session, "_TRUSTED_IDLE_SECONDS", 0)
    site = broker()
    sender = courier(site.keys(timeout="300ms"))
    sender.send(notes("a"))
    sender.send(notes("b", after=1))
    site.proxy.swallow(marker=bytes([PINGREQ << 4]), seconds=None)
    sender.send(notes("c", after=2))
    assert site.notes() == ["a", "b", "c"] and site.proxy.connections == 2


def test_no_more_are_in_flight_than_the_broker_allows(scripted, courier):
    sender = courier(scripted.keys | {"timeout": "300ms"})
    sending = scripted.submit(sender.send, notes(*"abcde"))
    welcome(scripted, b"\x21\0\2")
    acknowledge(scripted)
    with pytest.raises(Outage, match="no answer"):
        sending.result()
    assert [decode(scripted.expect(PUBLISH)[1][20:])[0]["note"] for _ in range(2)] == ["b", "c"]
    with pytest.raises(AssertionError, match="hung up"):
        scripted.expect(PUBLISH)


def test_reason_codes(scripted, courier):
    sender = courier(scripted.keys)
    sending = scripted.submit(sender.send, notes(*"abc"))
    welcome(scripted)
    for code in (b"\x10", b"\x99", b"\0"):
        acknowledge(scripted, code)
    (refusal,) = sending.result()
    assert refusal.row[-1] == "b" and "Payload format invalid" in refusal.reason
    sending = scripted.submit(sender.send, notes("d", after=3))
    acknowledge(scripted, b"\x97")
    with pytest.raises(Outage, match="Quota exceeded"):
        sending.result()


def test_a_broker_that_finds_every_payload_invalid_costs_no_row(scripted, courier):
    sending = scripted.submit(courier(scripted.keys).send, notes(*"a" * 11))
    welcome(scripted)
    for _ in range(11):
        acknowledge(scripted, b"\x99")
    with pytest.raises(Outage, match="every row"):
        sending.result()


def test_a_row_over_which_the_broker_says_goodbye_is_found(scripted, courier):
    sending = scripted.submit(courier(scripted.keys).deliver, notes("bad", "good"))
    for _ in range(2):
        welcome(scripted)
        scripted.expect(PUBLISH)
        scripted.send(0xE0, b"\x99\0")
    welcome(scripted)
    acknowledge(scripted)
    assert [refusal.row[-1] for refusal in sending.result()] == ["bad"]


@pytest.mark.parametrize("hangs_up", [False, True])
def test_it_falls_back_to_3_1_1(scripted, courier, hangs_up):
    sending = scripted.submit(courier(scripted.keys).send, notes("a"))
    assert scripted.accept() == 5
    if hangs_up:
        assert scripted.accept() == 5
    else:
        scripted.send(0x20, b"\0\1")
    assert welcome(scripted) == 4
    acknowledge(scripted)
    assert sending.result() == []


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("url", {"url": "mqtt://me:s3cret@localhost"}),
        ("url", {"url": "mqtt://localhost/topic"}),
        ("url", {"url": "mqtt://"}),
        ("topic", {"topic": "a/#"}),
        ("topic", {"topic": "a/{b"}),
        ("topic", {"topic": ""}),
        ("client_id", {"client_id": "a\0"}),
        ("compression", {"compression": "snappy"}),
        ("username", {"password": "s3cret"}),
        ("password_file", {"username": "me", "password_file": "missing"}),
        ("key", {"key": "edge.key"}),
        ("ca", {"ca": "ca.pem"}),
    ],
    ids=json.dumps,
)
def test_settings_that_cannot_work(courier, key, settings):
    with pytest.raises(ConfigError) as raised:
        courier({"url": "mqtt://localhost"} | settings)
    assert raised.value.key == f"drains.up.{key}" and "s3cret" not in str(raised.value)

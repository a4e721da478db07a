"""Which messages become events, and when they are acknowledged."""

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from gateway.sources.mqtt.source import EXCESS_BYTES
from hil.bench.usage import peak_rss_mib
from hil.harness import wait_until
from hil.sync_shim import slow_syncs
from tests.sources.scripted import PUBACK
from tests.sources.support import config, connected, state, stored_up_to

both_versions = pytest.mark.parametrize("version", ['version = "5"', 'version = "3.1.1"'], ids=["5", "3.1.1"])


def rows_committed(gateway):
    return gateway.status()["streams"]["readings"]["rows"]


@both_versions
def test_kills_under_load_lose_and_double_nothing(mosquitto, start, device, version):
    broker = mosquitto()
    gateway = connected(start(config(broker.port, version, 'id = "n"')))
    gateway.kill()
    meter = device(broker.port, "out/#")
    meter.send(*range(3_000))
    for count in (3_000, 6_000):
        gateway.start()
        wait_until(lambda: rows_committed(gateway))
        meter.send(*range(count, count + 300))
        for n in range(count + 300, count + 3_000):
            meter.client.publish("in/a", b'{"n":%d}' % n, 1)
            if n == count + 1_500:
                gateway.kill()
    meter.send(9_000)
    gateway.start()
    assert stored_up_to(gateway, 9_000) == list(range(9_001))
    assert gateway.sql("SELECT count(*) FROM decisions") == [(9_001,)]
    assert set(meter.heard_up_to(9_000)) == set(range(9_001))


def test_a_clean_stop_under_load_repeats_nothing_even_without_id(mosquitto, start, device):
    broker = mosquitto()
    gateway = connected(start(config(broker.port)))
    gateway.stop()
    device(broker.port).send(*range(20_000))
    gateway.start()
    wait_until(lambda: rows_committed(gateway))
    assert gateway.stop() == 0
    assert stored_up_to(gateway.start(), 19_999) == list(range(20_000))


def test_an_acknowledgement_follows_the_commit_and_never_reaches_a_later_connection(tmp_path, scripted, start):
    gateway = start(config(scripted.port), **slow_syncs(tmp_path, 400))
    scripted.accept()
    scripted.welcome()
    scripted.send_reading(1, packet_id=1)
    assert scripted.expect(PUBACK)[1] == b"\0\1"
    assert gateway.sql("SELECT n FROM readings") == [(1,)]

    scripted.send_reading(2, packet_id=2)
    wait_until(lambda: state(gateway)["received"] == 2)
    scripted.accept()
    scripted.welcome()
    scripted.send_reading(3, packet_id=3)
    assert scripted.expect(PUBACK)[1] == b"\0\3"


@both_versions
def test_an_old_retained_message_is_not_a_reading(mosquitto, start, device, version):
    broker = mosquitto()
    meter = device(broker.port)
    meter.send(1, retain=True)
    gateway = connected(start(config(broker.port, version)))
    meter.send(2, retain=True)
    stored_up_to(gateway, 2)
    gateway.stop()
    meter.send(3, retain=True)
    connected(gateway.start())
    meter.send(b"", retain=True)
    meter.send(4)
    assert stored_up_to(gateway, 4) == [2, 3, 4]
    assert state(gateway)["empty_ignored"] == 1
    assert gateway.sql("SELECT * FROM rejects") == []


def test_a_changed_topic_is_read_and_the_old_one_is_not(mosquitto, start, device):
    broker = mosquitto("log_type all")
    gateway, meter = connected(start(config(broker.port, topic="old/{device}"))), device(broker.port)
    gateway.stop()
    meter.send(1, topic="old/a")
    gateway.file.write_text(config(broker.port, topic="new/{device}"))
    connected(gateway.start())
    wait_until(lambda: "Sending UNSUBACK" in broker.log)
    meter.send(2, topic="old/a")
    meter.send(3, topic="new/a")
    assert stored_up_to(gateway, 3) == [3]
    assert state(gateway)["received"] == 2
    gateway.stop()
    connected(gateway.start())
    meter.send(4, topic="new/a")
    stored_up_to(gateway, 4)
    assert broker.log.count("Received UNSUBSCRIBE") == 1


@both_versions
def test_overlapping_streams_get_one_event_each_and_none_of_our_own(mosquitto, start, device, version):
    broker = mosquitto()
    others = f"""
        [sources.twin]
        kind = "mqtt"
        url = "mqtt://127.0.0.1:{broker.port}"
        [streams.everything]
        source = "plant"
        topic = "#"
        fields = {{ n = "int" }}
        [streams.only_a]
        source = "plant"
        topic = "+/a"
        fields = {{ n = "int" }}
    """
    publish = '["out/{device}", { to = "twin", topic = "copy/{device}" }]'
    gateway = connected(connected(start(config(broker.port, version, publish=publish) + others)), "twin")
    meter = device(broker.port, "#")
    meter.send(1)
    meter.send(2, topic="in/b")
    wait_until(lambda: len(meter.messages) == 6)
    meter.send(3)
    assert stored_up_to(gateway, 3) == stored_up_to(gateway, 3, "everything") == [1, 2, 3]
    assert stored_up_to(gateway, 3, "only_a") == [1, 3]


def test_odd_messages_cost_only_themselves(mosquitto, start, device):
    broker = mosquitto()
    gateway, meter = connected(start(config(broker.port))), device(broker.port)
    meter.send(b"\xff not JSON")
    # Legal, and more than paho's own reader accepts.
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty = ("note", "\ufeff" + "x" * 200)
    meter.send(1, properties=properties)
    meter.send(2, qos=0)
    meter.send(3, qos=2)
    assert stored_up_to(gateway, 3) == [1, 2, 3]

    before = peak_rss_mib(gateway.process.pid)
    meter.send(bytes(12 * EXCESS_BYTES), 4)
    assert stored_up_to(gateway, 4) == [1, 2, 3, 4]
    assert peak_rss_mib(gateway.process.pid) - before < 8 * EXCESS_BYTES / 2**20
    reasons = [reason for (reason,) in gateway.sql("SELECT reason FROM rejects")]
    assert len(reasons) == 2 and "limits.event_size" in reasons[1]
    assert "trying again" not in gateway.log

"""Decisions on their way to a broker."""

from gateway.sources.mqtt.sender import MOST_HANG_UPS, MOST_IN_FLIGHT
from hil.harness import wait_until
from tests.sources.support import await_problem, config, connected, state


def post(gateway, *numbers, note=None):
    assert gateway.post("readings", [{"n": n, "device": "a", "note": note} for n in numbers])[0] == 200


def drained(gateway):
    wait_until(lambda: state(gateway)["queued"] == 0, "the queue to drain")


def test_undelivered_decisions_outlast_a_kill_and_delivered_ones_are_not_sent_again(mosquitto, start, device):
    broker = mosquitto()
    broker.kill()
    gateway = start(config(broker.port))
    post(gateway, *range(50), note="x" * 50_000)
    assert state(gateway)["queued"] == 50
    gateway.kill()
    listener = device(broker.start().port, "out/#")
    drained(gateway.start())
    gateway.stop()
    post(gateway.start(), 50)
    assert listener.heard_up_to(50) == list(range(51))


def test_to_sends_decisions_to_another_broker(mosquitto, start, device):
    broker = mosquitto()
    gateway = start(f"""
        [sources.plant]
        kind = "mqtt"
        url = "mqtt://127.0.0.1:{broker.port}"
        [streams.readings]
        topic = "in/{{device}}"
        fields = {{ n = "int" }}
        [pipelines.decisions]
        sql = "SELECT * FROM readings"
        publish = ["here/{{device}}", {{ to = "plant", topic = "there/{{device}}", retain = true, expires = "1h" }}]
    """)
    local = device(gateway.mqtt_port, "here/#")
    local.send(1)
    assert local.heard_up_to(1) == [1]
    drained(gateway)
    remote = device(broker.port, "#")
    remote.heard_up_to(1)
    (message,) = remote.messages
    assert (message.topic, message.retain, message.qos) == ("there/a", True, 1)
    assert 0 < message.properties.MessageExpiryInterval <= 3_600


def test_the_queue_is_bounded_and_what_has_expired_is_not_sent(mosquitto, start):
    broker = mosquitto()
    broker.kill()
    gateway = start(config(broker.port, 'max_queue_size = "10kB"', publish='{ topic = "out", expires = "1ms" }'))
    post(gateway, *range(100))
    queued = state(gateway)["queued"]
    assert 0 < queued == 100 - state(gateway)["messages_dropped"] < 100
    broker.start()
    drained(gateway)
    assert state(gateway)["messages_expired"] == queued


def test_what_the_broker_will_not_take_costs_only_itself(tmp_path, mosquitto, start, device):
    (tmp_path / "acl").write_text("topic read #\ntopic write out/a\n")
    broker = mosquitto(f"max_packet_size 16000\nacl_file {tmp_path}/acl")
    gateway, listener = start(config(broker.port)), device(broker.port, "out/#")
    post(gateway, 1)
    post(gateway, 2, note="x" * 100_000)
    gateway.post("readings", {"n": 3, "device": "forbidden"})
    post(gateway, 4)
    assert listener.heard_up_to(4) == [1, 4]
    drained(gateway)
    assert state(gateway)["messages_refused"] == 2
    assert "packet size" in gateway.log and "Not authorized" in gateway.log


def test_a_message_that_makes_a_3_1_1_broker_hang_up_is_given_up(mosquitto, start, device):
    broker = mosquitto("max_packet_size 16000")
    gateway, listener = start(config(broker.port, 'version = "3.1.1"')), device(broker.port, "out/#")
    gateway.post("readings", [{"n": n, "device": "a", "note": "x" * size} for n, size in enumerate([1, 100_000, 1])])
    assert set(listener.heard_up_to(2)) == {0, 2}
    assert state(gateway)["messages_refused"] == 1
    assert f"each of the {MOST_HANG_UPS} times" in gateway.log


def test_a_broker_without_qos_1_or_retained_messages_gets_the_whole_backlog(mosquitto, start, device):
    broker = mosquitto("max_qos 0\nretain_available false")
    broker.kill()
    gateway = start(config(broker.port, publish='{ topic = "out", retain = true }'))
    count = 3 * MOST_IN_FLIGHT
    for first in range(0, count, 512):
        post(gateway, *range(first, first + 512))
    gateway.kill()
    listener = device(broker.start().port, "out")
    gateway.start()
    assert listener.heard_up_to(count - 1) == list(range(count))


def test_unconfirmed_and_over_quota_decisions_are_sent_again_within_receive_maximum(scripted, start):
    one_in_flight = b"\x21\0\1"
    gateway = start(config(scripted.port))
    scripted.accept()
    scripted.welcome(one_in_flight)
    post(connected(gateway), 1, 2)
    assert scripted.expect_decision()[0] == 1
    scripted.hang_up()
    await_problem(gateway, "connection")
    scripted.accept()
    scripted.welcome(one_in_flight)
    for expected, answer in [(1, b""), (2, b"\x97"), (2, b"\x10")]:
        number, packet_id = scripted.expect_decision()
        assert number == expected
        scripted.send(0x40, packet_id + answer)
    drained(gateway)
    assert state(gateway)["messages_refused"] == 0

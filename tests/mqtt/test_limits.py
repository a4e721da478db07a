"""What happens at each limit, and to clients that do not keep up."""

import re
import select
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway.config.network import ListenerTls, Mqtt
from gateway.mqtt.broker import COUNTERS
from gateway.mqtt.relay import LONGEST_FILTER
from hil.harness import wait_until
from tests.mqtt import raw
from tests.mqtt.helpers import LASTING, SITE, count, full_disk, peak_mib, reading, stored, wait_for_count
from tests.mqtt.raw import V5, V311

CONFIG = """
[mqtt]
max_packet_size = "100kB"
max_subscriptions = 3
max_inflight = 5
max_queue_size = "1MB"
"""


def numbered(how_many, size):
    return [n.to_bytes(4) + bytes(size - 4) for n in range(how_many)]


def test_packet_size(shared, join, version):
    client, before = join(shared, version=version), count(shared, "packets_too_large")
    assert client.publish("a", bytes(99_990)) == 0
    client.send(raw.publish(version, "a", bytes(100_000))[:10])
    assert (client.ending(), count(shared, "packets_too_large")) == (0x95 if version == V5 else None, before + 1)


def test_subscriptions(shared, join):
    client, before = join(shared), count(shared, "subscriptions_refused")
    assert client.subscribe("x" * (LONGEST_FILTER + 1), "1", "2", "3", "4", "1") == [0x8F, 1, 1, 1, 0x97, 1]
    client.unsubscribe("2")
    assert (client.subscribe("4"), count(shared, "subscriptions_refused")) == ([1], before + 2)


def test_messages_in_flight(shared, join, version, name):
    client = join(shared, version=version, to=name)
    join(shared).publish_all(name, "abcdefg")
    assert len(client.pending(acknowledge=False)) == 5
    client.send(raw.ack(raw.PUBACK, 1))
    assert [each.payload for each in client.pending(acknowledge=False)] == [b"f"]


def test_connections_and_sessions(start, dial, join):
    gateway = start("[mqtt]\nmax_connections = 2\nmax_sessions = 1")
    join(gateway, "first", **LASTING).leave()
    for version, refusal in ((V311, 3), (V5, 0x97)):
        assert dial(gateway, version).connect("second", **LASTING).connack.reason == refusal
    wait_for_count(gateway, "connections", 0)
    first, passing = join(gateway, "first", **LASTING), join(gateway)
    assert (dial(gateway).read(), count(gateway, "connections_refused")) == (None, 3)
    first.leave(session_expiry=0)
    wait_for_count(gateway, "connections", 1)
    assert join(gateway, "second", **LASTING).pending() == passing.pending() == []


def test_a_client_that_never_logs_in(start, dial):
    gateway = start('[mqtt]\nconnect_timeout = "200ms"')
    client = dial(gateway)
    client.send(raw.connect(V5)[:5])
    assert (client.read(), count(gateway, "connections_refused")) == (None, 1)


def test_retained_size(start, join):
    gateway = start(f"[mqtt]\nmax_retained_size = 1000\n{SITE}")
    client, watcher, large = join(gateway), join(gateway, to="+"), bytes(900)
    assert [client.publish(topic, bytes(300), retain=True) for topic in "abac"] == [0, 0, 0, 0x97]
    assert client.publish("a", large, qos=2, retain=True) == 0x97
    assert [each.topic for each in watcher.pending()] == ["a", "b", "a"]

    # Where nobody can be told no, the message goes out unretained, and takes the older one away.
    decisions = join(gateway, to="latest/+")
    client.publish("in/d", reading(-1))
    client.publish("a", large, qos=0, retain=True)
    join(gateway, will=raw.will("c", large, retain=True)).leave(0x04)
    assert (decisions.payloads(), watcher.payloads()) == ([reading(-1)], [large, large])
    assert ([each.topic for each in join(gateway, to="#").pending()], count(gateway, "retained_refused")) == (["b"], 5)

    codes = client.subscribe(*["#"] * 1_000)
    assert len(client.pending()) == codes.count(1) == 3


def test_retained_messages_alone_do_not_make_a_subscriber_slow(shared, join, name):
    publisher = join(shared)
    for n in range(20):
        publisher.publish(f"{name}/{n}", bytes(90_000), retain=True)
    reader = join(shared, to=f"{name}/+")
    publisher.publish(f"{name}/live", "live")
    assert [reader.message().payload for _ in range(21)][-1] == b"live"


@pytest.mark.parametrize("qos", [0, 1])
def test_a_subscriber_that_never_reads_is_cut_off_or_spooled_and_slows_nobody(shared, join, name, qos):
    before, payloads = count(shared, "slow_subscribers"), numbered(200, 90_000)
    stuck = join(shared, to=name, qos=qos, socket_buffer=4_096, will=raw.will(f"{name}/will"))
    spooled, healthy = join(shared, name, to=name, **LASTING), join(shared, to=name)
    watcher, publisher = join(shared, to=f"{name}/will"), join(shared)
    for payload in payloads:
        publisher.publish(name, payload)
        assert healthy.message().payload == payload
    assert (count(shared, "slow_subscribers"), watcher.message().payload) == (before + 1, b"gone")
    assert stuck.ending() in (0x97, None)
    assert [spooled.message().payload for _ in payloads] == payloads


def test_stuck_subscribers_share_one_limit_and_one_copy(start, join):
    gateway = start('[mqtt]\nmax_total_queue_size = "8MB"')
    for _ in range(100):
        join(gateway, to="a", qos=0, socket_buffer=4_096)
    bystander, before = join(gateway, to="b"), peak_mib(gateway)
    join(gateway).publish_all("a", numbered(1_200, 10_000))
    wait_until(lambda: count(gateway, "slow_subscribers") >= 95)
    assert bystander.pending() == []
    assert peak_mib(gateway) - before < 100


def test_a_full_session_queue_keeps_the_oldest_and_counts_the_rest(start, join):
    gateway, payloads = start('[mqtt]\nmax_session_queue_size = "52kB"'), numbered(8, 10_000)
    join(gateway, "away", to="a", **LASTING).leave()
    publisher = join(gateway)
    publisher.publish_all("a", payloads)
    assert (count(gateway, "queued"), count(gateway, "messages_dropped")) == (5, 3)
    reader = join(gateway, "away", **LASTING)
    assert reader.payloads() == payloads[:5]
    reader.settle()
    publisher.publish("a", payloads[7])
    assert reader.payloads() == payloads[7:]


def test_over_the_total_on_disk_only_small_queues_grow(start, join):
    gateway = start('[mqtt]\nmax_total_session_queue_size = "100kB"')
    for client_id in ("large", "small"):
        join(gateway, client_id, to=client_id, **LASTING).leave()
    publisher = join(gateway)
    wait_until(lambda: publisher.publish("large", bytes(10_000)) == 0 and count(gateway, "messages_dropped"))
    publisher.publish("small", "kept")
    assert join(gateway, "small", **LASTING).payloads() == [b"kept"]


def test_a_long_backlog_stays_on_disk(start, join):
    gateway = start()
    join(gateway, "away", to="a", **LASTING).leave()
    before, publisher, payloads = peak_mib(gateway), join(gateway), numbered(1_000, 100_000)
    for at in range(0, len(payloads), 20):
        publisher.publish_all("a", payloads[at : at + 20])
    reader = join(gateway, "away", **LASTING)
    assert all(reader.message().payload == payload for payload in payloads)
    assert peak_mib(gateway) - before < 50


def test_a_fleet_that_returns_to_backlogs_and_acknowledges_nothing_holds_little_and_starves_nobody(start, join):
    gateway, fleet = start('[mqtt]\nmax_total_queue_size = "16MiB"\nmax_inflight = 1'), range(120)
    for client_id in [*map(str, fleet), "good"]:
        join(gateway, client_id, to="a", **LASTING).leave()
    publisher, payloads = join(gateway), numbered(25, 40_000)
    for payload in payloads:
        publisher.publish("a", payload)
    before, stuck = peak_mib(gateway), [join(gateway, str(n), **LASTING) for n in fleet]
    for reader in (join(gateway, "good", **LASTING), stuck[0], stuck[-1]):
        assert [reader.message().payload for _ in payloads] == payloads
    assert peak_mib(gateway) - before < 50
    assert count(gateway, "slow_subscribers") == count(gateway, "messages_dropped") == 0


def test_a_client_that_acknowledges_late_is_not_held_up_by_the_backlogs_of_others(start, join):
    gateway, fleet = start('[mqtt]\nmax_total_queue_size = "16MiB"'), list(map(str, range(10)))
    for client_id in [*fleet, "late"]:
        join(gateway, client_id, to="a", **LASTING).leave()
    publisher, payloads = join(gateway), numbered(25, 40_000)
    for payload in payloads:
        publisher.publish("a", payload)
    for client_id in fleet:
        join(gateway, client_id, receive_maximum=1, **LASTING).settle()
    late = join(gateway, "late", **LASTING)
    late.socket.settimeout(10)
    assert [late.message(acknowledge=False).payload for _ in payloads] == payloads


def test_overload_pushes_back_and_loses_nothing(start, join):
    gateway, total = start(SITE), 30_000
    device, before = join(gateway, socket_buffer=65_536, keep_alive=60), peak_mib(gateway)
    packets = [raw.publish(V5, "in/d", reading(n) + b" " * 2_000, n % 2, n + 1) for n in range(total)]
    unsent = memoryview(b"".join(packets))
    with full_disk(gateway):
        # It is pushed back once the gateway has paused it and its socket takes no more.
        while (is_open := select.select([], [device.socket], [], 0.5)[1]) or not count(gateway, "publishers_paused"):
            unsent = unsent[device.socket.send(unsent[:16_384]) if is_open else 0 :]
            assert unsent, "the gateway took everything"
        assert peak_mib(gateway) - before < 40
    with ThreadPoolExecutor(1) as pool:
        acknowledged = pool.submit(lambda: [device.expect(raw.PUBACK).packet_id for _ in range(total // 2)])
        while unsent:
            unsent = unsent[device.socket.send(unsent[:65_536]) :]
        assert acknowledged.result() == list(range(2, total + 1, 2))
    assert stored(gateway, "d") == list(range(total))


@pytest.mark.parametrize("request_", [raw.PING, raw.unsubscribe(V5, ["a"] * 1_000)], ids=["pings", "committed replies"])
def test_a_client_that_never_reads_its_replies_is_cut_off(start, join, request_):
    gateway = start()
    client, before = join(gateway, socket_buffer=4_096), peak_mib(gateway)
    with pytest.raises(ConnectionError):
        for _ in range(2_000):
            client.send(request_ * (32_768 // len(request_)))
    assert count(gateway, "slow_subscribers") == 1
    assert peak_mib(gateway) - before < 50


def test_a_flood_of_pings_is_pushed_back_and_answered(shared, join):
    client, before = join(shared), count(shared, "publishers_paused")
    client.send(raw.PING * 20_000)
    assert {client.read().kind for _ in range(20_000)} == {raw.PINGRESP}
    assert count(shared, "publishers_paused") > before


def test_the_manual_names_every_setting_and_counter():
    named = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs/mqtt.md").read_text()))
    assert {*Mqtt.model_fields, *ListenerTls.model_fields, *COUNTERS} - named == set()

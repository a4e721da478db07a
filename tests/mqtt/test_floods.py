"""Many clients together, or one with costly packets, must not shut out another or use up the memory."""

import asyncio
import threading
from contextlib import suppress

import pytest

from gateway.crowd import Crowd
from gateway.mqtt.hasher import MOST_LOGINS_WAITING, Hasher
from gateway.mqtt.packets import Connect, ProtocolError, Publish
from gateway.mqtt.protocol import LONGEST_CLIENT_ID, MOST_FILTERS, ServerProtocol
from gateway.mqtt.sessions import SURE_PACKET_IDS
from gateway.mqtt.wire import MOST_PROPERTIES
from hil.harness import wait_until
from tests.mqtt import raw
from tests.mqtt.helpers import count, peak_mib
from tests.mqtt.raw import V5, V311

CONFIG = '[mqtt]\nmax_total_queue_size = "4MB"'


def test_those_that_have_not_logged_in_give_way(start, dial, join):
    gateway = start('[mqtt]\nmax_connections = 3\nconnect_timeout = "1h"')
    member, older, newer = join(gateway), dial(gateway), dial(gateway)
    assert (join(gateway).publish("a"), newer.read(), count(gateway, "connections_refused")) == (0, None, 1)
    assert older.connect().connack.reason == member.publish("a") == 0


@pytest.mark.parametrize("address", [str, lambda _: "router"], ids=["own addresses", "one address"])
def test_a_rush_leaves_the_first_to_finish_and_gives_the_last_a_while(address):
    crowd = Crowd()
    for device in range(100):
        if len(crowd) == 4:
            crowd.discard(crowd.middle())
        crowd.add(device, address(device))
    assert [crowd.take_next() for _ in range(4)] == [0, 1, 98, 99]


def test_a_flood_of_passwords_holds_up_only_its_own_address():
    order, begin = [], threading.Event()

    async def log_in(hasher, address):
        def verify():
            order.append(address)
            return begin.wait()

        try:
            return await hasher.check(verify, address)
        except ProtocolError as error:
            begin.set()
            return error.reason

    async def flood():
        hasher = Hasher()
        verdicts = await asyncio.gather(*(log_in(hasher, each) for each in ["a"] * MOST_LOGINS_WAITING + ["b"]))
        hasher.close()
        return verdicts

    assert asyncio.run(flood()) == [True] * (MOST_LOGINS_WAITING - 1) + [0x89, True]
    assert order[:3] == ["a", "b", "a"]


def test_what_follows_connect_is_not_read_before_the_login():
    protocol = ServerProtocol(1_000, waits_for_login=True)
    assert [type(each) for each in protocol.receive(raw.connect(V5) + raw.publish(V5, "a") * 2)] == [Connect]
    protocol.waits_for_login = False
    assert [type(each) for each in protocol.receive(b"")] == [Publish] * 2


@pytest.mark.parametrize(
    ("limit", "packets", "reason"),
    [
        (LONGEST_CLIENT_ID, lambda n: raw.connect(V5, "x" * n), 0x85),
        (MOST_PROPERTIES, lambda n: raw.connect(V5, user_property=[("", "")] * n), 0x95),
        (MOST_FILTERS, lambda n: raw.connect(V5) + raw.subscribe(V5, ["a"] * n), 0x95),
        (MOST_FILTERS, lambda n: raw.connect(V5) + raw.unsubscribe(V5, ["a"] * n), 0x95),
    ],
    ids=["client id", "properties", "subscribe", "unsubscribe"],
)
def test_limits_within_a_packet(limit, packets, reason):
    within, beyond = ServerProtocol(2**20), ServerProtocol(2**20)
    within.receive(packets(limit))
    beyond.receive(packets(limit + 1))
    assert (within.error, beyond.error.reason) == (None, reason)


def test_unfinished_packets_share_one_limit_and_the_largest_go(shared, join):
    small, packet = join(shared), raw.publish(V5, "a", bytes(1_000))
    small.send(packet[:-1])
    for _ in range(30):
        with suppress(ConnectionError):
            join(shared).send(raw.publish(V5, "a", bytes(1_000_000))[:-1])
    wait_until(lambda: count(shared, "packets_too_large") >= 15)
    small.send(packet[-1:])
    assert small.expect(raw.PUBACK).reason == 0


def test_one_large_message_is_not_copied_for_every_stuck_subscriber(start, join):
    gateway = start('[mqtt]\nmax_packet_size = "8MiB"\nmax_total_queue_size = "16MiB"')
    for _ in range(40):
        join(gateway, to="a", socket_buffer=4_096)
    before = peak_mib(gateway)
    assert join(gateway).publish("a", bytes(8_000_000)) == 0
    wait_until(lambda: count(gateway, "slow_subscribers") >= 36)
    assert peak_mib(gateway) - before < 150


def test_a_fleet_on_slow_links_keeps_its_connections_while_its_backlogs_wait(start, dial, join):
    gateway, names = start('[mqtt]\nmax_total_queue_size = "12MiB"'), [f"d{n}" for n in range(120)]
    for name in names:
        join(gateway, name, V311, to="a", clean=False).leave()
    join(gateway).publish_all("a", backlog := [bytes([n]) * 15_000 for n in range(16)])
    fleet = [dial(gateway, V311, socket_buffer=4_096, segment_size=536).connect(name, clean=False) for name in names]
    join(gateway).settle()
    assert count(gateway, "slow_subscribers") == 0
    assert [fleet[-1].message().payload for _ in backlog] == backlog


def test_costly_filters_are_granted_while_the_disk_is_full(start, join):
    gateway = start('disk.reserve = "1000000GiB"')
    wait_until(lambda: gateway.request("/healthz")[0] == 503)
    assert join(gateway).subscribe(*map(str, range(1_000))) == [1] * 1_000


def test_costly_filters_take_several_batches_and_keep_their_order(shared, join, name):
    client = join(shared)
    client.send(*(raw.publish(V5, f"{name}/{n}", "kept", qos=0, retain=True) for n in range(3_000)))
    client.settle()
    filters = [f"{name}/7", *["+/none"] * 100, f"{name}/live"]
    client.send(raw.subscribe(V5, filters), raw.publish(V5, f"{name}/live", "after", qos=0))
    assert (client.read().payload, client.read().codes, client.read().payload) == (b"kept", [1] * 102, b"after")


def test_filters_wills_and_packet_ids_share_one_limit(start, dial, join):
    gateway, deep = start(CONFIG), [f"{n}" + "/a" * 199 for n in range(300)]
    greedy = join(gateway)
    codes = greedy.subscribe(*deep, *map(str, range(300)))
    assert (codes[:200], codes[299], codes[-1]) == ([1] * 200, 0x97, 0x97)
    assert count(gateway, "subscriptions_refused") == codes.count(0x97)
    greedy.send(*(raw.publish(V5, "a", qos=2, packet_id=n) for n in range(1, SURE_PACKET_IDS + 2)))
    assert [greedy.expect(raw.PUBREC).reason for _ in range(SURE_PACKET_IDS + 1)] == [0] * SURE_PACKET_IDS + [0x97]
    assert dial(gateway).connect(will=raw.will("a", bytes(10_000))).connack.reason == 0x97

    modest = join(gateway, to="till/7/decision", will=raw.will("a"))
    assert modest.publish("a", qos=2) == 0
    greedy.leave()
    wait_until(lambda: modest.subscribe(deep[0]) == [1])

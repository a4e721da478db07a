"""A source whose events nobody takes, as when the disk is full. Here the test stands in for the commit loop."""

import asyncio
from contextlib import closing

from gateway.config.load import load_settings
from gateway.core.log import Instant
from gateway.core.site import Site
from gateway.sources.mqtt.source import WAITING_MESSAGES, MqttSource
from gateway.store.database import open_writer
from hil.harness import wait_until
from tests.sources.support import config


def test_it_stops_reading_and_stays_connected(tmp_path, mosquitto, device):
    broker, count = mosquitto("log_type debug\nlog_type information"), 4 * WAITING_MESSAGES
    (tmp_path / "gateway.toml").write_text(config(broker.port, 'keep_alive = "3s"'))
    site, events = Site(load_settings(tmp_path / "gateway.toml")), []

    def pings():
        return broker.log.count("Received PINGREQ from gateway-")

    def flood(source):
        wait_until(lambda: source.status()["connected"])
        device(broker.port).send(*range(count), qos=0)
        wait_until(lambda: source.status()["received"] >= WAITING_MESSAGES)
        # By the fourth unanswered ping, a reading link would have given the broker up.
        enough = pings() + 4
        wait_until(lambda: pings() >= enough)

    async def scenario(source):
        running = asyncio.create_task(source.run())
        await asyncio.to_thread(flood, source)
        assert source.status()["received"] < 3 * WAITING_MESSAGES
        async with asyncio.timeout(30):
            while len(events) < count:
                source.collect(events, Instant(0, 0), False)
                await asyncio.sleep(0.01)
        running.cancel()

    with closing(open_writer(tmp_path / "gateway.db")) as db:
        asyncio.run(scenario(MqttSource("plant", site, db, lambda: 0, lambda: None)))
    assert [payload for _, payload in events] == [b'{"n": %d}' % n for n in range(count)]
    assert broker.log.count("Sending CONNACK to gateway-") == 1

"""Tables as retained MQTT messages."""

import json

import pytest

from gateway.config.load import load_settings
from gateway.core.site import Site
from gateway.errors import ConfigError
from hil.harness import wait_until
from hil.mosquitto import Mosquitto
from tests.live.conftest import SITE, write
from tests.mqtt.conftest import dial, join
from tests.mqtt.raw import V311, RawClient

__all__ = ["dial", "join"]


def mirrored(mirror):
    return SITE.replace("[pipelines.apply]", f"mirror = {mirror}\n[pipelines.apply]")


def retained(port, to="#"):
    client = RawClient(port, V311).connect()
    client.subscribe(to, options=0)
    try:
        return {each.topic: json.loads(each.payload)["n"] for each in client.pending() if each.retain}
    finally:
        client.close()


def test_topics_follow_rows_through_changes_loads_reloads_and_kills(start, join):
    gateway = start(SITE)
    write(gateway, *((k, k) for k in range(1_200)))
    gateway.kill()
    gateway.file.write_text(mirrored('"old/{k}"'))
    gateway.start()
    wait_until(lambda: retained(gateway.mqtt_port) == {f"old/{k}": k for k in range(1_200)}, "the first rows")

    listener = join(gateway, to="old/1")
    assert json.loads(listener.message().payload) == {"k": 1, "n": 1, "note": None}
    write(gateway, (1, 1), (1, 7, "undo")), write(gateway, (1, 5_000, "move"))
    assert [each.payload for each in listener.pending()] == [b""]
    assert listener.publish("old/2", "{}", retain=True) == 0x87
    write(gateway, (2, 22))
    gateway.kill()
    (file := gateway.folder / "t.csv").write_text("k,n\n-1,9\n")
    assert gateway.cli("table", "load", "t", file).returncode == 0
    gateway.start()
    table = dict(gateway.sql("SELECT k, n FROM t"))
    wait_until(lambda: retained(gateway.mqtt_port) == {f"old/{k}": n for k, n in table.items()}, "the loaded row")

    gateway.file.write_text(mirrored('"new/{k}"'))
    assert gateway.request("/v1/reload", {})[0] == 200
    wait_until(lambda: retained(gateway.mqtt_port) == {f"new/{k}": n for k, n in table.items()}, "the new topics")
    gateway.file.write_text(SITE)
    assert gateway.request("/v1/reload", {})[0] == 200
    wait_until(lambda: not retained(gateway.mqtt_port), "the topics to be cleared")


def test_a_sites_own_broker_and_keys_that_are_no_topic(start, tmp_path):
    with Mosquitto(tmp_path / "broker") as broker:
        gateway = start(f"""
            sources.plant = {{ kind = "mqtt", url = "mqtt://127.0.0.1:{broker.port}" }}
            [tables.t]
            columns = "name TEXT PRIMARY KEY, n INTEGER"
            mirror = {{ to = "plant", topic = "t/{{name}}" }}
        """)
        assert gateway.request("/v1/tables/t", b"name,n\na/#+%,1\n" + b"x" * 70_000 + b",2\nb,3\n")[0] == 200
        wait_until(lambda: retained(broker.port) == {"t/a%2F%23%2B%25": 1, "t/b": 3}, "the rows")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (mirrored('"t/{n}"'), 'Write "t/{k}"'),
        (mirrored('"t/+/{k}"'), "must have the key's columns"),
        (mirrored('{ to = "plant", topic = "t/{k}" }'), "no broker `plant`"),
        (mirrored('"write/{k}"'), "no device may"),
        (mirrored('"t/{k}"') + '[tables.u]\ncolumns = "j TEXT PRIMARY KEY"\nmirror = "t/{j}"', "to the same topics"),
        ('[tables.u]\ncolumns = "j TEXT"\nmirror = "u"', "Give it a PRIMARY KEY"),
    ],
)
def test_mistakes_are_named(tmp_path, config, said):
    (tmp_path / "gateway.toml").write_text(config)
    with pytest.raises(ConfigError) as caught:
        Site(load_settings(tmp_path / "gateway.toml"))
    assert said in str(caught.value)

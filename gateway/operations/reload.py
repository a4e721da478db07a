"""What a reload may change, and the engine that takes over."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from gateway.config.settings import Settings
from gateway.config.types import Section
from gateway.core.engine import Engine
from gateway.core.meta import write_meta
from gateway.core.replication import Replicate
from gateway.core.site import Site
from gateway.errors import ConfigError
from gateway.files.tables import load_initial_tables
from gateway.sql.functions import add_functions
from gateway.values import quoted

_FIXED_PEER_KEYS = ("server", "server_memory", "host")
_RELOADED_MQTT_KEYS = ("users", "anonymous", "allow_anonymous")


def check_reloadable(old: Settings, new: Settings) -> None:
    if key := next(_fixed_keys_changed(old, new), None):
        raise ConfigError("changing it needs a restart", "Restart the gateway, or put it back.", key, str(new.file))


def successor(old: Engine, site: Site, age: int, replicate: Replicate | None) -> Engine:
    """Call it between transactions. If it fails, the old engine goes on."""
    _rehearse_loads(site, old.db)
    old.save_age(age)
    write_meta(old.db, "seq", old.last_seq)
    try:
        engine = Engine(site, old.db, time.monotonic, replicate=replicate)
    except BaseException:
        old.take_connection()
        raise
    engine.counts = old.counts
    return engine


def _rehearse_loads(site: Site, db: sqlite3.Connection) -> None:
    """The real load must wait for the new tables, and by then there is no way back."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as scratch:
        add_functions(scratch)
        scratch.execute("CREATE TABLE _meta (key PRIMARY KEY, value)")
        scratch.executemany("INSERT INTO _meta VALUES (?, ?)", db.execute("SELECT key, value FROM _meta"))
        for name, definition in site.tables.items():
            scratch.execute(f"CREATE TABLE {quoted(name)} {definition}")
        load_initial_tables(site, scratch)


def _fixed_keys_changed(old: Settings, new: Settings) -> Iterator[str]:
    if old.data_dir != new.data_dir:
        yield "data_dir"
    yield from (f"peers.{key}" for key in _FIXED_PEER_KEYS if getattr(old.peers, key) != getattr(new.peers, key))
    yield from (f"sources.{name}" for name in sorted(old.sources.keys() ^ new.sources.keys()))
    yield from (f"sources.{name}.kind" for name, was in old.sources.items() if was.kind != new.sources[name].kind)
    sections: list[tuple[str, Section, Section]] = [("http", old.http, new.http), ("mqtt", old.mqtt, new.mqtt)]
    sections += [(f"sources.{name}", source, new.sources[name]) for name, source in old.sources.items()]
    for section, before, after in sections:
        for key, value in before:
            if value != getattr(after, key) and not (section == "mqtt" and key in _RELOADED_MQTT_KEYS):
                yield f"{section}.{key}"

"""The whole of gateway.toml."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PrivateAttr

from gateway.config.dataflow import Pipeline, Table
from gateway.config.drains import Disk, Drain
from gateway.config.models import Model
from gateway.config.network import Http, Mqtt, MqttSource
from gateway.config.peers import Peers
from gateway.config.polling import HttpSource, ModbusSource
from gateway.config.serial import SerialSource
from gateway.config.streams import Stream
from gateway.config.types import Bytes, Count, Microseconds, Name, Section, default

AnySource = MqttSource | SerialSource | ModbusSource | HttpSource


class Limits(Section):
    event_size: Bytes = default("1MiB")
    events_per_message: Count = 10_000
    births_size: Bytes = default("64MiB")
    rejects_size: Bytes = default("256MiB")
    set_aside_size: Bytes = default("64MiB")
    held_size: Bytes = default("1GiB")
    alarms: Count = 100_000
    conflicts: Count = 10_000
    watched_keys: Count = 100_000
    console_rules: Count = 32
    window_memory: Bytes = default("256MiB")
    model_size: Bytes = default("64MiB")
    model_check_memory: Bytes = default("1GiB")
    model_check_time: Microseconds = default("20s")
    statement_time: Microseconds = default("1s")
    query_time: Microseconds = default("30s")
    query_rows: Count = 1_000_000
    query_memory: Annotated[Bytes, Field(ge=16 * 2**20, le=2**50)] = default("256MiB")
    subscriptions: Count = 2_000
    live_keys: Count = 100_000
    live_rows: Count = 1_000_000


class Settings(Section):
    data_dir: Path = Path("data")
    commit_interval: Microseconds = default("1ms")
    mqtt: Mqtt = Field(default_factory=Mqtt)
    http: Http = Field(default_factory=Http)
    peers: Peers = Field(default_factory=Peers)
    disk: Disk = Field(default_factory=Disk)
    limits: Limits = Field(default_factory=Limits)
    sources: dict[Name, Annotated[AnySource, Field(discriminator="kind")]] = Field(default_factory=dict)
    streams: dict[Name, Stream] = Field(default_factory=dict)
    tables: dict[Name, Table] = Field(default_factory=dict)
    models: dict[Name, Model] = Field(default_factory=dict)
    pipelines: dict[Name, Pipeline] = Field(default_factory=dict)
    drains: dict[Name, Drain] = Field(default_factory=dict)

    _file: Path = PrivateAttr(Path("gateway.toml"))

    @property
    def file(self) -> Path:
        return self._file

    @property
    def database(self) -> Path:
        return self.data_dir / "gateway.db"

    @property
    def brokers(self) -> dict[str, MqttSource]:
        return {name: source for name, source in self.sources.items() if isinstance(source, MqttSource)}

    def broker_for(self, source: str | None) -> str | None:
        """Where messages about a source's events go by default: back to it, or else to the built-in listener."""
        return source if source in self.brokers else None

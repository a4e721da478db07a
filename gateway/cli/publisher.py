"""An MQTT client for commands that play the part of devices."""

import ssl
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from gateway.cli.client import running_daemon
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.sources.mqtt.link import Login
from gateway.tls import client_context

_IN_FLIGHT = 500
# What Mosquitto allows a client by default.
_IN_FLIGHT_AT_A_BROKER = 20
_SECONDS_TO_ANSWER = 60


@dataclass(frozen=True)
class Credentials:
    username: str | None = None
    password: str | None = None
    cert: Path | None = None
    key: Path | None = None


class Publisher:
    """Publishes at QoS 1, to the built-in listener or to a source's broker. Leaving waits for every PUBACK."""

    def __init__(self, settings: Settings, source: str | None, credentials: Credentials) -> None:
        self.acknowledged = 0
        self.refusals: Counter[str] = Counter()
        self._sent, self._is_connected, self._failure = 0, False, ""
        self._changed = threading.Condition()
        self._window = _IN_FLIGHT_AT_A_BROKER if source else _IN_FLIGHT
        is_old = source is not None and settings.brokers[source].version == "3.1.1"
        self.client = Client(
            CallbackAPIVersion.VERSION2, protocol=MQTTv311 if is_old else MQTTv5, reconnect_on_failure=False
        )
        self.client.max_inflight_messages = 0
        self.client.on_connect, self.client.on_publish = self._on_connect, self._on_publish
        self.client.on_disconnect = self._on_disconnect
        self._address = (
            self._aim_at_source(settings, source) if source else self._aim_at_listener(settings, credentials)
        )
        if credentials.username:
            self.client.username_pw_set(credentials.username, credentials.password)

    def __enter__(self) -> Self:
        try:
            self.client.connect(*self._address)
        except OSError as error:
            raise GatewayError(f"cannot connect to {self._address[0]}:{self._address[1]}: {error}") from None
        self.client.loop_start()
        self._wait(lambda: self._is_connected)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            if kind is None:
                self._wait(lambda: self._answered == self._sent)
        finally:
            self.client.disconnect()
            self.client.loop_stop()

    @property
    def _answered(self) -> int:
        return self.acknowledged + self.refusals.total()

    def publish(self, topic: str, payload: bytes) -> None:
        self._wait(lambda: self._sent - self._answered < self._window)
        self._sent += 1
        self.client.publish(topic, payload, qos=1)

    def _aim_at_source(self, settings: Settings, source: str) -> tuple[str, int]:
        config = settings.brokers[source]
        login = Login(source, config)
        self.client.username_pw_set(config.username, login.password)
        if login.tls:
            self.client.tls_set_context(login.tls)
        return config.address

    def _aim_at_listener(self, settings: Settings, credentials: Credentials) -> tuple[str, int]:
        contact = running_daemon(settings)
        if contact.mqtt_port is None:
            raise GatewayError("the built-in listener is off\n  Set mqtt.enabled = true.")
        if tls := settings.mqtt.tls:
            # It must show the very certificate that the configuration names, whatever host that is made out to.
            context = client_context("mqtt.tls", tls.cert, credentials.cert, credentials.key)
            context.check_hostname = False
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            self.client.tls_set_context(context)
        return contact.mqtt_host, contact.mqtt_port

    def _wait(self, is_met: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or is_met(), _SECONDS_TO_ANSWER)
            if self._failure or not is_met():
                raise GatewayError(
                    f"{self._failure or 'the broker does not answer'}; {self.acknowledged:,} were acknowledged"
                )

    def _on_connect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        with self._changed:
            self._is_connected = not reason.is_failure
            if reason.is_failure:
                self._failure = f"the broker refused the login ({reason}): give --username and --password, or --cert"
            self._changed.notify()

    def _on_publish(self, _: Client, __: Any, ___: int, reason: ReasonCode, ____: Any) -> None:
        with self._changed:
            if reason.is_failure:
                self.refusals[str(reason)] += 1
            else:
                self.acknowledged += 1
            self._changed.notify()

    def _on_disconnect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        with self._changed:
            self._failure = self._failure or f"the connection ended ({reason})"
            self._changed.notify()

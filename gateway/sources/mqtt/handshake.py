"""From an open socket to a subscribed session, and the version of MQTT in which to try."""

from typing import Any

from paho.mqtt.client import Client, ConnectFlags
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from gateway.sources.mqtt.link import Link

_UNSUPPORTED_VERSION = 0x84
# A broker that is restarting hangs up too, so once proves nothing.
_HANG_UPS_BEFORE_FALLBACK = 2


class Handshake:
    """It subscribes at QoS 1, because paho acknowledges QoS 2 before we could commit."""

    def __init__(self, link: Link, filters: list[str], stale_filters: list[str]) -> None:
        self.link, self._filters, self._stale_filters = link, filters, stale_filters
        self.answer: ReasonCode | None = None
        self.told: Properties | None = None
        self.found_session = self.is_subscribed = self.has_unsubscribed = False
        self.granted_only_qos_0: list[str] = []
        # The packet id of the latest request. The answer to one from before a reload means nothing.
        self._awaited: int | None = None
        link.client.on_connect, link.client.on_subscribe = self._on_connect, self._on_subscribe
        link.client.on_unsubscribe = self._on_unsubscribe

    def _on_connect(self, _: Client, __: Any, flags: ConnectFlags, reason: ReasonCode, told: Properties | None) -> None:
        self.answer, self.told, self.found_session = reason, told, flags.session_present
        if reason.is_failure:
            self.link.close(f"the broker refused us: {reason}")
        else:
            self._subscribe()

    def change_filters(self, filters: list[str], stale_filters: list[str]) -> None:
        self._filters, self._stale_filters, self.has_unsubscribed = filters, stale_filters, False
        if self.answer is not None and not self.link.lost.done():
            self._subscribe()
            self.link.flush()

    def _subscribe(self) -> None:
        client = self.link.client
        if not self._filters:
            self._subscribed()
        elif client.speaks_v5:
            options = SubscribeOptions(qos=1, noLocal=True, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)
            _, self._awaited = client.subscribe([(topic_filter, options) for topic_filter in self._filters])
        else:
            _, self._awaited = client.subscribe([(topic_filter, 1) for topic_filter in self._filters])

    def _on_subscribe(self, _: Client, __: Any, packet_id: int, reasons: list[ReasonCode], ___: Any) -> None:
        if packet_id != self._awaited:
            return
        for topic_filter, reason in zip(self._filters, reasons, strict=True):
            if reason.is_failure:
                self.link.close(f'the broker refused the subscription to "{topic_filter}": {reason}')
                return
            if reason.value == 0:
                self.granted_only_qos_0.append(topic_filter)
        self._subscribed()

    def _subscribed(self) -> None:
        # Only now, so that a topic which both an old and a new filter match is never unsubscribed.
        self._awaited = self.link.client.unsubscribe(self._stale_filters)[1] if self._stale_filters else None
        self.is_subscribed = True

    def _on_unsubscribe(self, _: Client, __: Any, packet_id: int, *___: Any) -> None:
        self.has_unsubscribed |= packet_id == self._awaited


class VersionChoice:
    """Unless a version is set: 5, then 3.1.1 if the broker refuses 5 or, as some old ones do, just hangs up."""

    def __init__(self, configured: str | None) -> None:
        self.speaks_v5, self._is_fixed, self._hang_ups = configured != "3.1.1", configured is not None, 0

    def falls_back_after(self, ended: Handshake) -> bool:
        if self._is_fixed:
            return False
        if not self.speaks_v5:
            # The broker may have been upgraded or misjudged, unless it has just said no in 3.1.1.
            self.speaks_v5 = ended.answer is None or ended.is_subscribed
            return False
        self._hang_ups = self._hang_ups + 1 if ended.answer is None and ended.link.was_hung_up else 0
        is_refused = ended.answer is not None and ended.answer.value == _UNSUPPORTED_VERSION
        if is_refused or self._hang_ups >= _HANG_UPS_BEFORE_FALLBACK:
            self.speaks_v5, self._hang_ups = False, 0
        return not self.speaks_v5

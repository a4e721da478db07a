"""Rows as JSON, published to an upstream broker at QoS 1."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.reasoncodes import ReasonCode

from gateway.drains.destination import Outage, Page, Parcel, Refusal, Setup, Span
from gateway.drains.destinations.access import check_password, check_tls, split_address, wrong
from gateway.drains.destinations.channel import HungUp
from gateway.drains.destinations.messages import MOST_DOUBTFUL_REFUSALS, Packer, Row, halves, json_rows, plain_size
from gateway.drains.destinations.mqtt_session import Dismissed, Message, Session, WrongVersion
from gateway.drains.destinations.mqtt_topics import Topics
from gateway.topics import is_safe_text

GROUP_SIZE = 64 * 1024
# How often a broker must hang up on a row, and the link carry twice its bytes, before the row is blamed.
ROUNDS_OF_A_TRIAL = 5
_FIRST_FAILURE, _TOPIC_INVALID, _TOO_LARGE, _PAYLOAD_INVALID = 0x80, 0x90, 0x95, 0x99
# Not a code of MQTT's: the outcome of a trial.
_HANGS_UP = 0x100
_LONGEST_LOGIN = 65_000


class Mqtt:
    def __init__(self, setup: Setup) -> None:
        self._setup, config = setup, setup.config
        fix = "Write mqtt://HOST:1883, or mqtts://HOST:8883 for TLS."
        url = split_address(setup, "url", config.url.get_secret_value(), ("mqtt", "mqtts"), fix)
        if "@" in url.netloc:
            raise wrong(setup, "url", "the address holds credentials", "Move them to `username` and `password`.")
        if url.path.strip("/") or url.query or url.fragment:
            raise wrong(setup, "url", "it holds more than a host and a port", "The topic goes in `topic`.")
        uses_tls = url.scheme == "mqtts"
        self._address = url.hostname or "", url.port or (8883 if uses_tls else 1883), uses_tls
        check_tls(setup, uses_tls, "mqtts")
        check_password(setup, config.username is not None)
        # It differs from any source's, whose session a clean start would erase.
        self._client_id = (config.client_id or f"drain-{setup.gateway}-{setup.name}") + "-first" * setup.is_urgent
        for key, text in (("client_id", self._client_id), ("username", config.username or "")):
            if not is_safe_text(text) or len(text.encode()) > _LONGEST_LOGIN:
                raise wrong(setup, key, "it holds a control character, or is too long")
        self._topics, self._packer = Topics(setup), Packer(setup, "object")
        self._faults_of_rows = {_TOO_LARGE, _HANGS_UP, _PAYLOAD_INVALID, *[_TOPIC_INVALID] * self._topics.has_columns}
        self._session: Session | None = None
        self._has_spoken_v5 = self._goes_singly = False
        self._group_size = config.message_size or GROUP_SIZE
        # The largest packet that the broker ever took, and the smallest that lost a trial.
        self._largest_taken, self._hangs_up_at = 0, float("inf")
        # For each source, how many rows were set aside on weak evidence since one was taken.
        self._doubtful: Counter[str] = Counter()

    def connect(self) -> None:
        if not (self._session and self._session.is_alive()):
            self._reconnect()

    def settle(self, span: Span) -> tuple[int, bool]:
        return span.until, False

    def send(self, parcel: Parcel) -> list[Refusal]:
        source, refusals, doubtful, has_taken = parcel.span.source, list[Refusal](), 0, False
        for page in parcel.pages():
            waiting = deque(self._messages(parcel, page))
            for message, code in self._publish(waiting, refusals):
                if code < _FIRST_FAILURE:
                    has_taken, self._largest_taken = True, max(self._largest_taken, message.size)
                elif code not in self._faults_of_rows:
                    raise Outage(f"the broker takes nothing on {message.topic.decode()[:200]!r}: {_in_words(code)}")
                elif len(message.rows) > 1:
                    if code in (_TOO_LARGE, _HANGS_UP):
                        self._group_size = min(self._group_size, plain_size(message.rows) // 2)
                    self._halve(message, waiting)
                else:
                    refusals.append(Refusal(message.rows[0].values, f"{_in_words(code)} ({message.size:,} bytes)"))
                    is_its_size = code == _TOO_LARGE or (code == _HANGS_UP and 0 < self._largest_taken < message.size)
                    doubtful += not is_its_size
        if not has_taken and doubtful and self._doubtful[source] + doubtful > MOST_DOUBTFUL_REFUSALS:
            raise Outage(f"the broker has refused every row of `{source}`: {refusals[-1].reason}")
        self._doubtful[source] = 0 if has_taken else self._doubtful[source] + doubtful
        self._goes_singly = False
        return refusals

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    def _reconnect(self) -> Session:
        self.close()
        version = self._setup.config.version
        if version is None:
            # Some old brokers just hang up. So does a bad link, and 3.1.1 reports no refusal, so it is the last resort.
            with suppress(WrongVersion):
                for _ in range(2):
                    with suppress(*([] if self._has_spoken_v5 else [HungUp])):
                        return self._open(True)
        return self._open(version == "5")

    def _open(self, speaks_v5: bool) -> Session:
        session = Session(self._setup, self._client_id, speaks_v5)
        session.open(*self._address)
        self._session, self._has_spoken_v5 = session, speaks_v5
        return session

    def _messages(self, parcel: Parcel, page: Page) -> Iterator[Message]:
        pairs = zip(
            self._topics.of(parcel.span.source, parcel.columns, page), json_rows(parcel.columns, page), strict=True
        )
        if self._packer.format == "object":
            yield from (self._message(topic, [row]) for topic, row in pairs)
            return
        by_topic: dict[bytes, list[Row]] = {}
        for topic, row in pairs:
            by_topic.setdefault(topic, []).append(row)
        for topic, rows in by_topic.items():
            yield from (self._message(topic, group) for group in self._packer.groups(rows, self._group_size))

    def _message(self, topic: bytes, rows: list[Row]) -> Message:
        return Message(topic, self._packer.body(rows), rows)

    def _halve(self, message: Message, waiting: deque[Message]) -> None:
        waiting.extendleft(self._message(message.topic, rows) for rows in reversed(halves(message.rows)))

    def _publish(self, waiting: deque[Message], refusals: list[Refusal]) -> Iterator[tuple[Message, int]]:
        """A message that is larger than any before it goes alone, so that no other is blamed for a hang-up."""

        def ordinary(session: Session) -> Iterator[Message]:
            while waiting and waiting[0].size <= session.proven and not self._excess(session, waiting[0]):
                yield waiting.popleft()

        while waiting:
            session = self._session or self._reconnect()
            message = waiting[0]
            excess = self._excess(session, message)
            if len(message.rows) > 1 and (excess or plain_size(message.rows) > self._group_size):
                self._halve(waiting.popleft(), waiting)
            elif excess:
                refusals.append(Refusal(waiting.popleft().rows[0].values, excess))
            elif message.size > session.proven or self._goes_singly:
                yield waiting.popleft(), self._publish_alone(session, message)
            else:
                try:
                    yield from session.publish(ordinary(session))
                except Dismissed as dismissal:
                    self._goes_singly = dismissal.code in self._faults_of_rows
                    raise

    def _excess(self, session: Session, message: Message) -> str | None:
        if (most := self._setup.config.message_size) and len(message.payload) > most:
            return f"it has {len(message.payload):,} bytes, and `message_size` is {most:,}"
        if message.size > session.largest_packet:
            return f"its packet has {message.size:,} bytes, and the broker's limit is {session.largest_packet:,}"
        return None

    def _publish_alone(self, session: Session, message: Message) -> int:
        """A broker may refuse a large packet by hanging up, as a bad link does. A trial tells them apart: on new
        connections in turn, the message is cut off each time, while twice its bytes in small packets get through.
        """
        # Splitting a message loses nothing, so that needs less proof.
        rounds = 0 if message.size >= self._hangs_up_at else ROUNDS_OF_A_TRIAL if len(message.rows) == 1 else 1
        is_unproven = message.size > session.proven
        for round_number in range(rounds + 1):
            if round_number > 1:
                self._reconnect().carry_filler(2 * message.size)
            session = self._reconnect() if round_number else session
            began = time.monotonic()
            try:
                ((_, code),) = session.publish([message])
            except HungUp:
                if not is_unproven or time.monotonic() - began > session.keep_alive_seconds:
                    raise
                continue
            except Dismissed as dismissal:
                if dismissal.code not in self._faults_of_rows:
                    raise
                self.close()
                return dismissal.code
            if code < _FIRST_FAILURE:
                session.proven = max(session.proven, message.size)
                self._hangs_up_at = self._hangs_up_at if message.size < self._hangs_up_at else float("inf")
            return code
        self._reconnect().carry_filler(2 * message.size)
        if len(message.rows) == 1:
            self._hangs_up_at = min(self._hangs_up_at, message.size)
        return _HANGS_UP


def _in_words(code: int) -> str:
    if code == _HANGS_UP:
        return "the broker hangs up on a packet of this size, though the link is sound"
    for packet_type in (PacketTypes.PUBACK, PacketTypes.DISCONNECT):
        with suppress(KeyError, ValueError):
            return str(ReasonCode(packet_type, identifier=code))
    return f"reason code {code:#x}"

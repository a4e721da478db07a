"""Takes a boot's entries once each and in order, and says what to acknowledge."""

from collections import Counter

from gateway.bridge import messages
from gateway.bridge.boots import Boot
from gateway.bridge.description import Description, Unfit
from gateway.bridge.inbox import MAX_WAITING, MAX_WAITING_BYTES, Inbox, Note
from gateway.bridge.messages import ENTRY_LAYOUT, HALF, LOSS, LOSS_LAYOUT, MASK, MAX_KINDS, Status, is_after

WINDOW = 1_024
MAX_EARLY_BYTES = 2**20
_ENTRIES_BETWEEN_ACKS = WINDOW // 4
# In case a request to resend was itself lost.
_ENTRIES_BETWEEN_REQUESTS = 16

_unpack_entry, _VALUES_AT = ENTRY_LAYOUT.unpack_from, ENTRY_LAYOUT.size


class Entries:
    """Those that come after a gap are kept, so that the device can skip them once the gap is filled."""

    def __init__(self, boot: Boot, description: Description, counts: Counter[str]) -> None:
        self.boot, self.description, self._counts = boot, description, counts
        self.is_ack_due = True
        self._early: dict[int, bytearray] = {}
        self._early_size = 0
        self._acked = boot.received
        # The round in which the entry that comes next was lost; the last one asked about; and entries since.
        self._lost_in: int | None = None
        self._asked_about: int | None = None
        self._since_asking = 0

    def take(self, frame: bytearray, inbox: Inbox, now: int, wall_offset: int) -> None:
        boot = self.boot
        boot_id, seq, round_, kind, tick = _unpack_entry(frame)
        if boot_id != boot.id:
            return
        if seq != boot.received or len(inbox.readings) >= MAX_WAITING or inbox.size >= MAX_WAITING_BYTES:
            self._set_aside(frame, seq, round_)
            return
        self._lost_in = None
        self._accept(frame, kind, boot.clock.time_of(tick, now) + wall_offset, inbox)
        while self._early and inbox.room and (early := self._early.pop(boot.received, None)):
            self._early_size -= len(early)
            kind, tick = _unpack_entry(early)[3:]
            self._accept(early, kind, boot.clock.time_of(tick, now) + wall_offset, inbox)
            self.is_ack_due = True

    def on_status(self, status: Status, inbox: Inbox, wall: int) -> None:
        boot, self.is_ack_due = self.boot, True
        if is_after(status.oldest, boot.received) and inbox.room:
            # Another database has acknowledged these, or this one before it was restored from a backup.
            self.note(inbox, wall, "gap", (status.oldest - boot.received) & MASK)
            boot.received = inbox.cursors[boot] = status.oldest
        if is_after(status.sending, boot.received):
            self._lost_in, self._asked_about = status.round, None
        self._early = {seq: frame for seq, frame in self._early.items() if is_after(seq, boot.received)}
        self._early_size = sum(map(len, self._early.values()))

    def note(self, inbox: Inbox, wall: int, what: str, count: int) -> None:
        about, boot = self.description, self.boot
        inbox.notes.append(Note(wall, about.device, about.firmware, boot.id, boot.received, what, count))
        inbox.cursors[boot] = boot.received
        # Few entries make notes, so their share of the limit is kept out of the path of readings.
        inbox.size += MAX_WAITING_BYTES // MAX_WAITING

    def outgoing(self, room: int) -> bytes:
        boot, resend_round = self.boot, None
        is_news = self._lost_in != self._asked_about or self._since_asking >= _ENTRIES_BETWEEN_REQUESTS
        if room and self._lost_in is not None and is_news:
            resend_round = self._asked_about = self._lost_in
            self._since_asking = 0
        elif not self.is_ack_due and (boot.received - self._acked) & MASK < _ENTRIES_BETWEEN_ACKS:
            return b""
        self.is_ack_due, self._acked = False, boot.received
        return messages.ack(boot.id, boot.stored, boot.received, min(room, WINDOW), resend_round)

    def _set_aside(self, frame: bytearray, seq: int, round_: int) -> None:
        ahead = (seq - self.boot.received) & MASK
        if ahead >= HALF or seq in self._early:
            self._counts["repeats"] += 1
        elif 0 < ahead < WINDOW and self._early_size < MAX_EARLY_BYTES:
            self._early[seq] = frame
            self._early_size += len(frame)
        if ahead < HALF:
            self._lost_in = round_
            self._since_asking += 1

    def _accept(self, frame: bytearray, kind: int, time: int, inbox: Inbox) -> None:
        kinds, boot = self.description.kinds, self.boot
        if kind < len(kinds):
            try:
                payload = kinds[kind].json(frame, _VALUES_AT, time)
            except Unfit as error:
                self._reject(frame, kinds[kind].topic, str(error), inbox)
            else:
                inbox.readings.append((kinds[kind].topic, payload, None))
                inbox.size += len(payload)
        elif kind == LOSS and len(frame) >= _VALUES_AT + LOSS_LAYOUT.size:
            for what, count in zip(("overflow", "invalid"), LOSS_LAYOUT.unpack_from(frame, _VALUES_AT), strict=True):
                if count:
                    self.note(inbox, time, what, count)
        elif kind < MAX_KINDS or kind == LOSS:
            reason = "the report of loss is cut short" if kind == LOSS else f"the device described no kind {kind}"
            self._reject(frame, f"{self.description.device}/{kind}".encode(), reason, inbox)
        else:
            self._counts["unknown_frames"] += 1
        boot.received = inbox.cursors[boot] = (boot.received + 1) & MASK

    def _reject(self, frame: bytearray, topic: bytes, reason: str, inbox: Inbox) -> None:
        inbox.readings.append((topic, bytes(frame[_VALUES_AT:]), reason))
        inbox.size += len(frame)

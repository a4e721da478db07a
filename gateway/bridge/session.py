"""The conversation on one link. Bytes go in through `receive`, and come out of `outgoing`.

A boot is opened once its device has sent a status, a description and the time. Only then is it acknowledged, and only
then does the device send entries. Times are monotonic microseconds; `wall_offset` turns them into times since 1970.
"""

import struct
from collections import Counter

from gateway.bridge import messages
from gateway.bridge.boots import Boot, Boots
from gateway.bridge.commands import Commands
from gateway.bridge.description import Description
from gateway.bridge.entries import Entries
from gateway.bridge.frames import MAX_FRAME_SIZE, FrameReader
from gateway.bridge.inbox import Inbox
from gateway.bridge.introduction import Introduction
from gateway.bridge.messages import ENTRY, ENTRY_LAYOUT, FROM_GATEWAY, Status, is_after
from gateway.bridge.retry import Retry
from gateway.times import SECOND

_SAMPLES_BEFORE_OPENING = 3
_QUESTIONS_KEPT = 16
# After such a silence, the device's clock is asked again before its readings are dated.
_LONGEST_SILENCE = 5 * SECOND
_LONGEST_DEAFNESS = 10 * SECOND
_DEAF = "it is heard, but does not answer; check the wire to its RX, and that its firmware calls edge_bridge_receive"


class Session:
    def __init__(self, boots: Boots | None = None, source: str = "", counts: Counter[str] | None = None) -> None:
        self._boots, self._source = boots or Boots(), source
        self.wall_offset = 0
        self.inbox = Inbox()
        self.commands = Commands()
        self.counts = Counter[str]() if counts is None else counts
        self.problem: str | None = None
        # Of the device that was last opened.
        self.description: Description | None = None
        self._reader = FrameReader()
        self._introduction: Introduction | None = None
        self._questions: dict[int, int] = {}
        self._sync = Retry(100_000, 900_000)
        self._heard_at = self._bytes_at = self._frame_began_at = 0
        # When the first status came that no answer has followed.
        self._unanswered_since: int | None = None
        self._is_offer_due = False
        self._forget_device()

    @property
    def boot(self) -> Boot | None:
        """The one that is open."""
        return self._entries.boot if self._entries else None

    @property
    def damaged(self) -> int:
        return self._reader.damaged

    def reconnect(self) -> None:
        """The port was closed or opened."""
        self._reader.forget()
        self._forget_device()
        self._sync.restart()
        self.problem = self._unanswered_since = None

    def receive(self, data: bytes, now: int) -> bool:
        """Takes any bytes at all. Says whether they completed a frame from a device."""
        if self._silence(data, now) > _LONGEST_SILENCE:
            self._forget_device()
            self._unanswered_since = None
        is_alive, inbox, wall_offset, least = False, self.inbox, self.wall_offset, ENTRY_LAYOUT.size
        for frame in self._reader.feed(data):
            if frame[0] == ENTRY and len(frame) >= least:
                is_alive = True
                if self._entries:
                    self._entries.take(frame, inbox, now, wall_offset)
            elif frame[0] < FROM_GATEWAY:
                is_alive = True
                try:
                    self._on_frame(frame, now)
                except struct.error:
                    self.counts["unknown_frames"] += 1
        if is_alive:
            self._heard_at = now
        return is_alive

    def outgoing(self, now: int) -> bytes:
        """Call it after anything else, and twenty times a second. What it gives is repeated if it is lost."""
        data = b""
        if self._sync.take(now):
            token = self._boots.chance.getrandbits(32)
            self._questions[token] = now
            if len(self._questions) > _QUESTIONS_KEPT:
                del self._questions[next(iter(self._questions))]
            data += messages.sync(token, now + self.wall_offset)
        if self._is_offer_due:
            # No id is offered twice, so two boots cannot be answered with the same one.
            self._is_offer_due = False
            data += messages.offer(self._boots.fresh_id())
        if self._candidate and self._introduction:
            data += self._introduction.outgoing(now, self._candidate.id)
        self.commands.expire(now)
        if self._entries and self._status:
            data += self._entries.outgoing(self.inbox.room)
            data += self.commands.outgoing(now, self._entries.boot, min(self._status.longest_frame, MAX_FRAME_SIZE))
        return data

    def take(self) -> Inbox:
        """Take from all sessions at once, for one commit: two may hold entries of a device that has moved."""
        inbox, self.inbox = self.inbox, Inbox()
        inbox.cursors = {boot: boot.received for boot in inbox.cursors}
        return inbox

    def stored(self, inbox: Inbox) -> None:
        """It has been committed."""
        for boot, seq in inbox.cursors.items():
            if is_after(seq, boot.stored):
                boot.stored = seq
        if self._entries and inbox.cursors:
            self._entries.is_ack_due = True

    def _silence(self, data: bytes, now: int) -> int:
        """How long there was none before these bytes. On a slow line, one frame may take longer than the limit."""
        began = self._frame_began_at if self._reader.is_mid_frame else now
        silence = max(began - self._heard_at, now - self._bytes_at)
        if data:
            self._bytes_at, self._frame_began_at = now, now if 0 in data else began
        return silence

    def _forget_device(self) -> None:
        self._candidate: Boot | None = None
        self._status: Status | None = None
        self._entries: Entries | None = None
        self._samples = 0

    def _on_frame(self, frame: bytearray, now: int) -> None:
        boot = self._candidate
        if frame[0] == messages.STATUS:
            self._on_status(frame, now)
            if self._unanswered_since is None:
                self._unanswered_since = now
            elif now - self._unanswered_since > _LONGEST_DEAFNESS:
                self.problem = self.problem or _DEAF
        elif frame[0] == messages.TIME:
            boot_id, token, tick = messages.TIME_LAYOUT.unpack_from(frame)
            if boot and boot.id == boot_id and token in self._questions:
                boot.clock.add(self._questions.pop(token), tick, now)
                self._samples, self._unanswered_since = self._samples + 1, None
                if self._samples < _SAMPLES_BEFORE_OPENING:
                    self._sync.restart()
                elif self._samples == _SAMPLES_BEFORE_OPENING:
                    self._sync.rest(now)
                    self._open_if_ready(now)
        elif frame[0] == messages.DESCRIPTION:
            boot_id, offset = messages.DESCRIPTION_LAYOUT.unpack_from(frame)
            if boot and boot.id == boot_id and self._introduction:
                self._introduction.take(offset, bytes(frame[messages.DESCRIPTION_LAYOUT.size :]))
                self.problem = self._introduction.problem
                self._open_if_ready(now)
        elif frame[0] == messages.RESULT:
            boot_id, token, turn, outcome = messages.RESULT_LAYOUT.unpack_from(frame)
            if boot and boot.id == boot_id:
                self.commands.hear_result(token, outcome)
                self.commands.hear_turn(turn)
        else:
            self.counts["unknown_frames"] += 1

    def _on_status(self, frame: bytearray, now: int) -> None:
        if len(frame) > 1 and frame[1] != messages.VERSION:
            self._forget_device()
            self.problem = f"it speaks version {frame[1]} of the protocol, and this gateway only {messages.VERSION}"
            return
        status = Status(*messages.STATUS_LAYOUT.unpack_from(frame))
        if not status.boot:
            self._forget_device()
            self._is_offer_due = True
            if self._introduction and self._introduction.problem:
                self._introduction = None
            return
        announced = status.description_size, status.description_crc
        if not self._introduction or (self._introduction.size, self._introduction.crc) != announced:
            self._forget_device()
            self._introduction = Introduction(*announced)
        if not self._candidate or self._candidate.id != status.boot:
            self._forget_device()
            self._candidate = self._boots.known.get(status.boot) or Boot(status.boot, status.oldest, status.oldest)
            self._sync.restart()
            self._introduction.retry.restart()
        self._status, self.problem, self._is_offer_due = status, self._introduction.problem, False
        self.commands.hear_turn(status.turn)
        if self._entries:
            self._entries.on_status(status, self.inbox, now + self.wall_offset)
        else:
            self._open_if_ready(now)

    def _open_if_ready(self, now: int) -> None:
        boot, status = self._candidate, self._status
        description = self._introduction and self._introduction.description
        if self._entries or not (boot and status and description):
            return
        if self._samples < _SAMPLES_BEFORE_OPENING or not self.inbox.room:
            return
        if (known := self._boots.known.get(boot.id, boot)) is not boot:
            # Another port opened it meanwhile.
            known.clock = boot.clock
            boot = self._candidate = known
        self.description, self._entries = description, Entries(boot, description, self.counts)
        if boot.id not in self._boots.known:
            boot.stored = boot.received = status.oldest
            self._entries.note(self.inbox, now + self.wall_offset, "boot", 1)
        self._boots.use(boot, self._source)
        self._entries.on_status(status, self.inbox, now + self.wall_offset)

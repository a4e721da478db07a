"""Carries a snapshot to a peer that needs records which have been trimmed."""

import asyncio
import hashlib
import logging
import secrets
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.errors import GatewayError
from gateway.peers import wire
from gateway.peers.host import Host
from gateway.peers.link import MOST_WINDOW_BYTES, Link

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SILENT_SECONDS = 30
ABANDONED_SECONDS = 60
LEAST_PAUSE_SECONDS, MOST_PAUSE_SECONDS = 1.0, 120.0
_FAULTS = (GatewayError, OSError, sqlite3.Error)


@dataclass
class _Offer:
    token: int
    # Alone in its folder, apart from what SQLite puts beside it.
    file: Path
    asked_at: float
    end: wire.SnapshotEnd | wire.Missing | None = None


class SnapshotServer:
    """Keeps at most one for each member, and writes one at a time."""

    def __init__(self, folder: Path, host: Host, counts: Counter[str]) -> None:
        self._folder, self._host, self._counts = folder, host, counts
        self._offers: dict[int, _Offer] = {}
        self._has_work = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            while offer := next((each for each in self._offers.values() if each.end is None), None):
                offer.end = await self._write(offer.file)
                if isinstance(offer.end, wire.Missing) or offer not in self._offers.values():
                    _delete(offer.file)

    async def _write(self, file: Path) -> wire.SnapshotEnd | wire.Missing:
        try:
            file.parent.mkdir(mode=0o700, parents=True)
            await self._host.write_snapshot(file)
            return await asyncio.to_thread(_describe, file)
        except _FAULTS as error:
            log.warning("Cannot write a snapshot for a peer: %s", error)
            return wire.Missing()

    def answer(self, member: int, request: wire.SnapshotRequest) -> list[wire.Answer]:
        offer = self._offers.get(member)
        if request.offset < 0 or (request.offset and (not offer or offer.token != request.token)):
            return [wire.Missing()]
        if not offer or offer.token != request.token:
            self._withdraw(member)
            offer = self._offers[member] = _Offer(request.token, self._folder / secrets.token_hex(8) / "snapshot", 0)
            self._has_work.set()
        offer.asked_at = time.monotonic()
        if not isinstance(offer.end, wire.SnapshotEnd):
            return [offer.end or wire.Writing()]
        size = wire.PIECE_BYTES
        try:
            with offer.file.open("rb") as file:
                file.seek(min(request.offset, offer.end.size))
                data = file.read(max(min(request.most_bytes, MOST_WINDOW_BYTES) // size, 1) * size)
        except OSError:
            return [wire.Missing()]
        pieces = (wire.SnapshotPiece(request.offset + at, data[at : at + size]) for at in range(0, len(data), size))
        return [*pieces, offer.end]

    def finish(self, member: int, token: int) -> None:
        if (offer := self._offers.get(member)) and offer.token == token:
            self._counts["snapshots_sent"] += isinstance(offer.end, wire.SnapshotEnd)
            self._withdraw(member)

    def tidy(self) -> None:
        for member, offer in list(self._offers.items()):
            if time.monotonic() - offer.asked_at > ABANDONED_SECONDS:
                self._withdraw(member)

    def _withdraw(self, member: int) -> None:
        if (offer := self._offers.pop(member, None)) and offer.end:
            _delete(offer.file)


class SnapshotFetcher:
    def __init__(self, folder: Path, host: Host, counts: Counter[str]) -> None:
        self._file, self._host, self._counts = folder / "incoming" / "snapshot", host, counts
        self._problem: str | None = None
        self._is_reserved = False
        self._failures = 0
        self._ready_at = 0.0

    @property
    def is_ready(self) -> bool:
        return not self._is_reserved and time.monotonic() >= self._ready_at

    @property
    def problem(self) -> str | None:
        """It lapses if no other attempt turns out to be needed."""
        return self._problem if self._is_reserved or time.monotonic() < self._ready_at + SILENT_SECONDS else None

    def reserve(self, holders: Sequence[Link]) -> Link:
        """Chooses the one to `fetch` from."""
        self._is_reserved = True
        return holders[self._failures % len(holders)]

    async def fetch(self, link: Link, has_helped: Callable[[], bool]) -> None:
        token = secrets.randbits(48)
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                end = await self._download(link, token)
            finally:
                link.request(wire.SnapshotDone(token))
            if await asyncio.to_thread(_describe, self._file) != end:
                raise GatewayError("it was damaged on the way")
            await self._host.merge_snapshot(self._file)
            self._counts["snapshots_received"] += 1
            self._problem, self._failures = None, 0 if has_helped() else self._failures + 1
        except _FAULTS as error:
            self._counts["snapshots_failed"] += 1
            self._failures += 1
            if (problem := f"Cannot take a snapshot from {link.peer.name}: {error}") != self._problem:
                log.warning("%s", problem)
            self._problem = problem
        finally:
            _delete(self._file)
            self._is_reserved = False
            pause = LEAST_PAUSE_SECONDS * 2 ** min(self._failures, 16)
            self._ready_at = time.monotonic() + min(pause, MOST_PAUSE_SECONDS)

    async def _download(self, link: Link, token: int) -> wire.SnapshotEnd:
        offset, active_at = 0, time.monotonic()
        arrived = bytearray()

        def take(piece: wire.Message) -> None:
            if isinstance(piece, wire.SnapshotPiece) and piece.offset == offset + len(arrived):
                arrived.extend(piece.data)

        with self._file.open("wb") as file:
            while time.monotonic() - active_at < SILENT_SECONDS:
                answer = None
                if link.is_heard:
                    answer = await link.ask(wire.SnapshotRequest(token, offset, link.pace.window_bytes), take)
                if isinstance(answer, wire.Missing):
                    raise GatewayError("it could not write one, or has restarted; see its log")
                if arrived or isinstance(answer, wire.Writing):
                    active_at = time.monotonic()
                if isinstance(answer, wire.SnapshotEnd) and answer.size - offset > shutil.disk_usage(file.name).free:
                    raise GatewayError(f"its {answer.size:,} bytes do not fit on this disk")
                if arrived:
                    offset += await asyncio.to_thread(file.write, bytes(arrived))
                    arrived.clear()
                else:
                    await asyncio.sleep(POLL_SECONDS)
                if isinstance(answer, wire.SnapshotEnd) and offset >= answer.size:
                    return answer
        raise GatewayError("it stopped answering")


def _describe(file: Path) -> wire.SnapshotEnd:
    with file.open("rb") as content:
        return wire.SnapshotEnd(file.stat().st_size, hashlib.file_digest(content, "sha256").digest())


def _delete(file: Path) -> None:
    shutil.rmtree(file.parent, ignore_errors=True)

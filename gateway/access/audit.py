"""Who changed what. It is kept outside the database, so that SQL cannot read it and a stalled commit cannot stop it.

Changes are in one journal, sign-ins and refusals in another: those who may change nothing cannot push a change out.
"""

import asyncio
import heapq
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec

from gateway.access.gist import cut
from gateway.access.roles import Role
from gateway.errors import GatewayError
from gateway.store.files import make_folder, sync_folder
from gateway.times import format_time

log = logging.getLogger(__name__)

FOLDER = "access"
MOST_LISTED = 10_000
MOST_UNWRITTEN = 1_000
_JOURNALS = ("changes", "sign-ins")
# Beyond so many in a period, refusals are only counted. The first is for a token, and the second for all without.
_REFUSALS_OF_A_TOKEN, _REFUSALS_OF_STRANGERS = 10, 3
_SECONDS_PER_PERIOD = 60
_BLOCK_SIZE = 2**16


class Entry(msgspec.Struct, kw_only=True):
    # It gives the order, whatever the clock did.
    id: int = 0
    time: str = ""
    # None for a signal, and for a caller with no valid token.
    name: str | None = None
    role: Role | None = None
    address: str | None = None
    action: str
    target: str | None = None
    details: dict[str, Any] = {}
    outcome: Literal["done", "failed", "refused"] = "done"
    error: str | None = None

    @classmethod
    def of(cls, action: str, failure: BaseException | None, **details: Any) -> "Entry":
        """For what the daemon does with no request."""
        error = None if failure is None else cut(str(failure) or type(failure).__name__)
        return cls(action=action, details=details, outcome="failed" if error else "done", error=error)


class _Journal:
    """JSON Lines in two files. When the newer is full, it takes the place of the older."""

    def __init__(self, data_dir: Path, name: str) -> None:
        self._newer, self._older = (data_dir / FOLDER / f"{name}{part}.jsonl" for part in ("", ".old"))
        self.unwritten: deque[Entry] = deque()

    def append(self, lines: bytes, largest_file: int) -> None:
        size = self._newer.stat().st_size if self._newer.exists() else 0
        if size and size + len(lines) > largest_file:
            self._newer.replace(self._older)
            size = 0
        make_folder(self._newer.parent, 0o700)
        with open(self._newer, "a+b", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                lines = b"\n" + lines  # a power cut tore the last one
            try:
                while lines:
                    lines = lines[file.write(lines) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        if not size:
            sync_folder(self._newer.parent)

    def newest_first(self) -> Iterator[Entry]:
        for file in (self._newer, self._older):
            for line in _lines_backwards(file):
                try:
                    yield msgspec.json.decode(line, type=Entry)
                except ValueError:
                    continue


def _lines_backwards(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            end, rest = file.seek(0, os.SEEK_END), b""
            while end:
                start = file.seek(max(0, end - _BLOCK_SIZE))
                rest, *lines = (file.read(end - start) + rest).split(b"\n")
                yield from reversed(lines)
                end = start
            yield rest
    except FileNotFoundError:
        return
    except OSError as error:
        raise GatewayError(f"cannot read {path}: {error.strerror}\n  Run this as the gateway's user.") from None


def read_trail(data_dir: Path, limit: int) -> list[Entry]:
    """Newest first."""
    journals = [_Journal(data_dir, name).newest_first() for name in _JOURNALS]
    return list(islice(heapq.merge(*journals, key=lambda entry: -entry.id), limit))


class Trail:
    def __init__(self, data_dir: Path, size: int) -> None:
        self._data_dir, self._largest_file = data_dir, size // (2 * len(_JOURNALS))
        self._changes, self._sign_ins = self._journals = [_Journal(data_dir, name) for name in _JOURNALS]
        self._last_id = max((entry.id for entry in read_trail(data_dir, 1)), default=0)
        self._writing, self._is_failing = asyncio.Lock(), False
        self._refusals: Counter[str | None] = Counter()
        self._period_began = time.monotonic()
        # Entries that the disk did not take, and for which memory had no room either.
        self.lost = 0

    @property
    def unwritten(self) -> int:
        return sum(len(journal.unwritten) for journal in self._journals) if self._is_failing else 0

    async def record(self, entry: Entry, is_change: bool = True) -> None:
        """On disk when this returns, unless the disk refuses. That must not stop the change that would mend it."""
        self._add(self._changes if is_change else self._sign_ins, entry)
        await asyncio.shield(self._write())
        if self._is_failing:
            log.warning("not yet in the audit trail: %s", msgspec.json.encode(entry).decode())

    async def record_refusal(self, entry: Entry) -> None:
        self._refusals[entry.name] += 1
        if self._refusals[entry.name] <= _allowance(entry.name):
            await self.record(entry, is_change=False)

    async def keep_up(self, is_stopping: bool = False) -> None:
        if is_stopping or time.monotonic() - self._period_began > _SECONDS_PER_PERIOD:
            for name, count in self._refusals.items():
                if (more := count - _allowance(name)) > 0:
                    summary = Entry(name=name, action="more refusals", details={"count": more}, outcome="refused")
                    self._add(self._sign_ins, summary)
            self._refusals, self._period_began = Counter(), time.monotonic()
        await self._write()

    async def newest(self, limit: int) -> list[Entry]:
        async with self._writing:
            entries = await asyncio.to_thread(read_trail, self._data_dir, limit)
            entries += [entry for journal in self._journals for entry in journal.unwritten]
        return heapq.nlargest(limit, entries, key=lambda entry: entry.id)

    def _add(self, journal: _Journal, entry: Entry) -> None:
        self._last_id += 1
        entry.id, entry.time = self._last_id, str(format_time(time.time_ns() // 1_000_000 * 1_000))
        if self._is_failing and len(journal.unwritten) >= MOST_UNWRITTEN:
            self.lost += 1
        else:
            journal.unwritten.append(entry)

    async def _write(self) -> None:
        async with self._writing:
            try:
                for journal in self._journals:
                    if entries := list(journal.unwritten):
                        lines = msgspec.json.Encoder().encode_lines(entries)
                        await asyncio.to_thread(journal.append, lines, self._largest_file)
                        for _ in entries:
                            journal.unwritten.popleft()
            except OSError as error:
                if not self._is_failing:
                    log.error("cannot write the audit trail: %s. Its entries wait in memory.", error.strerror)
                self._is_failing = True
            else:
                self._is_failing = False


def _allowance(name: str | None) -> int:
    return _REFUSALS_OF_A_TOKEN if name else _REFUSALS_OF_STRANGERS

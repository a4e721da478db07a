"""Parquet files in Hive partitions, in a folder or in S3.

A file is named after its span and is never replaced, so sending a span again adds only what is missing. A restored
backup may have forgotten where its spans ended. So a mark, named after a span's beginning, is written before its files.
"""

from typing import Protocol
from urllib.parse import quote

import msgspec

from gateway.drains.destination import Outage, Parcel, Refusal, Setup, Span
from gateway.drains.destinations.lake.encoding import Encoder
from gateway.drains.destinations.lake.partitions import ELSEWHERE, Grain, folder_of, keys_beside
from gateway.files.label import LABEL_KEY, Label


class Shelf(Protocol):
    """Where the files lie. What it has is whole and durable. Its calls raise Outage."""

    def connect(self) -> None: ...

    def read(self, name: str) -> bytes | None: ...

    def has(self, name: str) -> bool: ...

    def put(self, name: str, content: bytes | memoryview) -> None: ...

    def close(self) -> None: ...


class Mark(msgspec.Struct):
    """All that decides which file a row of the span goes to, whatever the settings and the other rows are by then."""

    until: int
    partition: Grain
    keys: list[str]
    # Months, days or hours since 1970.
    partitions: list[int]


class Lake:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._shelf = setup, _shelf(setup)

    def connect(self) -> None:
        self._shelf.connect()

    def settle(self, span: Span) -> tuple[int, bool]:
        if (mark := self._mark(span)) is None:
            return span.until, False
        return mark.until, self._shelf.has(_mark_name(span._replace(after=mark.until)))

    def send(self, parcel: Parcel) -> list[Refusal]:
        span, config, mark = parcel.span, self._setup.config, self._mark(parcel.span)
        if mark and mark.until != span.until:
            raise Outage(f"{_mark_name(span)} was just written by another drain: give each a `url` of its own")
        label = msgspec.json.encode(Label(self._setup.gateway, *span))
        encoder = Encoder(parcel.columns, {LABEL_KEY: label}, config.compression or "zstd")
        if mark:
            files = encoder.encode(parcel.pages(), mark.partition, mark.partitions)
        else:
            files = encoder.encode(parcel.pages(), config.partition, None)
            keys = keys_beside(config.partition, parcel.columns)
            mark = Mark(span.until, config.partition, keys, sorted(files.keys() - {ELSEWHERE}))
            self._shelf.put(_mark_name(span), msgspec.json.encode(mark))
        for number in sorted(files):
            folder = f"{_escaped(span.source)}/{folder_of(mark.partition, mark.keys, number)}"
            name = f"{folder}/{_escaped(span.origin)}-{span.after}-{span.until}.parquet"
            # After a restore, one that is there may hold more rows than we do.
            if not self._shelf.has(name):
                self._shelf.put(name, files.pop(number))
        return []

    def close(self) -> None:
        self._shelf.close()

    def _mark(self, span: Span) -> Mark | None:
        if (content := self._shelf.read(name := _mark_name(span))) is None:
            return None
        try:
            if (mark := msgspec.json.decode(content, type=Mark)).until > span.after:
                return mark
        except ValueError:
            pass
        raise Outage(f"{name} is damaged: remove it, and the files named {span.origin}-{span.after}-*.parquet")


def _shelf(setup: Setup) -> Shelf:
    if setup.config.way == "s3":
        from gateway.drains.destinations.lake.bucket import Bucket

        return Bucket(setup)
    from gateway.drains.destinations.lake.folder import Folder

    return Folder(setup)


def _mark_name(span: Span) -> str:
    return f"_marks/{_escaped(span.source)}/{_escaped(span.origin)}/{span.after}"


def _escaped(name: str) -> str:
    return quote(name, safe="()").replace(".", "%2E")

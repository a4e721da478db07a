"""Rows as JSON messages, for HTTP and MQTT."""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from gateway.drains.destination import Page, Setup
from gateway.drains.destinations.access import wrong
from gateway.values import Columns, for_json

# While upstream takes nothing of a source, no more rows than this are set aside: the fault may well be upstream's.
MOST_DOUBTFUL_REFUSALS = 10
# No upstream is believed to find this many bytes too many.
SURELY_SMALL = 1_024


class Row(NamedTuple):
    values: Sequence[Any]
    json: bytes


def json_rows(columns: Columns, page: Page) -> list[Row]:
    names, encode = list(columns), msgspec.json.Encoder().encode
    shown = [for_json(kind, values) for kind, values in zip(columns.values(), page, strict=True)]
    texts = (encode(dict(zip(names, row, strict=True))) for row in zip(*shown, strict=True))
    return list(map(Row, zip(*page, strict=True), texts))


def halves(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def plain_size(rows: list[Row]) -> int:
    """At least the bytes of their message before compression."""
    return sum(len(row.json) + 1 for row in rows) + 1


class Packer:
    def __init__(self, setup: Setup, default_format: str) -> None:
        config = setup.config
        if config.compression not in (None, "none", "gzip"):
            cause = f'messages cannot be compressed with "{config.compression}"'
            raise wrong(setup, "compression", cause, 'Choose "gzip" or "none".')
        self.format, self.compresses = config.format or default_format, config.compression == "gzip"

    def groups(self, rows: Iterable[Row], most_bytes: int) -> Iterator[list[Row]]:
        """The rows of each message. One that is too large by itself is alone."""
        group: list[Row] = []
        size = 1
        for row in rows:
            size += len(row.json) + 1
            if group and (size > most_bytes or self.format == "object"):
                yield group
                group, size = [], len(row.json) + 2
            group.append(row)
        if group:
            yield group

    def body(self, rows: list[Row]) -> bytes:
        if self.format == "object":
            text = rows[0].json
        elif self.format == "array":
            text = b"[%b]" % b",".join(row.json for row in rows)
        else:
            text = b"".join(row.json + b"\n" for row in rows)
        # With no date in it, the same rows make the same bytes.
        return gzip.compress(text, 6, mtime=0) if self.compresses else text

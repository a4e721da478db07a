"""The queries of routes whose handlers read them by hand, for OpenAPI and the audit trail."""

from typing import Literal

import msgspec


class AlarmsQuery(msgspec.Struct):
    all: bool = False


class TableQuery(msgspec.Struct):
    file: str = "upload.csv"


class LiveQuery(msgspec.Struct):
    key: list[str] = []
    where: str | None = None
    by: str | None = None
    columns: str | None = None
    every: str | None = None
    after: str | None = None
    format: Literal["lines"] | None = None


class HistoryQuery(msgspec.Struct):
    key: list[str] = []
    by: str | None = None
    columns: str | None = None
    around: int | None = None
    rows: int = 600


class RejectsQuery(msgspec.Struct):
    stream: str | None = None
    limit: int = 50
    before: int | None = None


class WhyQuery(msgspec.Struct):
    seq: int
    key: str | None = None

"""The shapes of answers that handlers build as plain objects, for the OpenAPI description."""

from typing import Any, Literal, NotRequired, TypedDict

Object = dict[str, Any]


class Error(TypedDict):
    error: str


class Health(TypedDict):
    status: Literal["ok", "stalled"]
    reason: NotRequired[str]


class Status(TypedDict):
    version: str
    pid: int
    uptime_seconds: int
    stalled: str | None
    seq: int
    commits: int
    disk: Object
    http: Object
    mqtt: Object | None
    sources: dict[str, Object]
    streams: dict[str, Object]
    pipelines: dict[str, Object]
    models: dict[str, Object]
    peers: Object | None
    drains: dict[str, Object]
    open_alarms: int


class StreamState(TypedDict):
    stream: str
    paused: bool
    held: int
    skipped: NotRequired[int]


class Retried(TypedDict):
    passed: int
    failed: int
    not_retried: dict[str, int]


class Loaded(TypedDict):
    table: str
    inserted: int
    skipped: int


class Alarm(TypedDict):
    name: str
    key: Any
    severity: str
    raised_at: str
    cleared_at: str | None
    acknowledged_at: str | None
    peer: str | None


class History(TypedDict):
    columns: list[str]
    types: list[str]
    rows: list[list[Any]]
    complete: bool


class Reject(TypedDict):
    seq: int
    time: str
    stream: str
    topic: str | None
    reason: str
    payload: str
    size: int


class Model(TypedDict):
    name: str
    live: str | None
    candidate: str | None
    trial: str | None
    share: float | None
    previous: str | None
    comparison: Object | None
    drift: dict[str, float] | None
    refusals: int
    changed: NotRequired[bool]


class Reloaded(TypedDict):
    reloaded: str


class Acknowledged(TypedDict):
    acknowledged: int


class Invitation(TypedDict):
    invitation: str


class Flushed(TypedDict):
    flushed: list[str]


class Retrying(TypedDict):
    retrying: int


class Discarded(TypedDict):
    discarded: int


class Ended(TypedDict):
    ended: bool


class Revoked(TypedDict):
    revoked: str


class Removed(TypedDict):
    removed: str

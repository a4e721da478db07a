"""Rows as JSON, posted to an HTTP endpoint."""

import base64
import hashlib
import re
import uuid
from collections import deque
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote, unquote, urlsplit

from gateway.drains.destination import Outage, Parcel, Refusal, Setup, Span
from gateway.drains.destinations.access import check_password, rereading, wrong
from gateway.drains.destinations.messages import (
    MOST_DOUBTFUL_REFUSALS,
    SURELY_SMALL,
    Packer,
    Row,
    halves,
    json_rows,
    plain_size,
)
from gateway.drains.destinations.web import Reply, WebClient, retry_after, status_in_words
from gateway.logins import login_headers
from gateway.values import Columns

MESSAGE_SIZE = 2**20
_ABOUT_THE_ROWS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_REMEDIES = {
    **dict.fromkeys((301, 302, 303, 307, 308), "; redirects are not followed, so set `url` to where it leads"),
    **dict.fromkeys((401, 403), "; check the credentials"),
    **dict.fromkeys((404, 405), "; check `url`"),
    415: "; check `format` and `compression`",
}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OWN_HEADERS = ("content-length", "content-encoding", "transfer-encoding", "idempotency-key")
_LONGEST_EXCERPT, _SHORTEST_SECRET_IN_URL = 200, 8


@dataclass
class _Evidence:
    """Whether the endpoint takes any row of a source that has these columns."""

    columns: Columns
    taken: Row | None = None
    # How many were set aside before any was taken.
    doubtful: int = 0
    took_the_latest: bool = False


class Http:
    def __init__(self, setup: Setup) -> None:
        self._setup, config = setup, setup.config
        self._template = config.url.get_secret_value()
        self._web, self._packer = WebClient(setup, self._template), Packer(setup, "array")
        if re.search("[{}]", re.sub(r"\{(from|gateway)\}", "", self._template)):
            raise wrong(setup, "url", "only {from} and {gateway} can stand in it", "Write other braces as %7B and %7D.")
        _check_login(setup)
        self._login = login_headers(f"drains.{setup.name}", config)
        self._message_size = config.message_size or MESSAGE_SIZE
        # It falls with each 413.
        self._group_size = self._message_size
        self._evidence: dict[str, _Evidence] = {}

    def connect(self) -> None:
        with rereading():
            self._login = login_headers(f"drains.{self._setup.name}", self._setup.config)
        self._web.connect()

    def settle(self, span: Span) -> tuple[int, bool]:
        return span.until, False

    def send(self, parcel: Parcel) -> list[Refusal]:
        source = parcel.span.source
        if source not in self._evidence or self._evidence[source].columns != parcel.columns:
            self._evidence[source] = _Evidence(parcel.columns)
        refusals: list[Refusal] = []
        suspects: list[tuple[Row, Reply]] = []
        for page in parcel.pages():
            waiting = deque(self._packer.groups(json_rows(parcel.columns, page), self._group_size))
            while waiting:
                rows = waiting.popleft()
                body = self._packer.body(rows)
                if len(rows) > 1 and (len(body) > self._message_size or plain_size(rows) > self._group_size):
                    waiting.extendleft(reversed(halves(rows)))
                elif len(body) > self._message_size:
                    reason = f"it has {len(body):,} bytes, and `message_size` is {self._message_size:,}"
                    refusals.append(Refusal(rows[0].values, reason))
                elif reply := self._offer(source, rows, body):
                    is_too_large = reply.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(body) > SURELY_SMALL
                    if len(rows) > 1:
                        self._group_size = plain_size(rows) // 2 if is_too_large else self._group_size
                        waiting.extendleft(reversed(halves(rows)))
                    elif is_too_large:
                        refusals.append(Refusal(rows[0].values, self._reason(reply)))
                    else:
                        suspects.append((rows[0], reply))
                        # Early, or an endpoint that refuses everything would be sent each row many times.
                        if len(suspects) == MOST_DOUBTFUL_REFUSALS:
                            self._require_health(parcel, reply)
        return refusals + self._judge(parcel, suspects) if suspects else refusals

    def close(self) -> None:
        self._web.close()

    def _judge(self, parcel: Parcel, suspects: list[tuple[Row, Reply]]) -> list[Refusal]:
        """A row is at fault only if it is refused again right after the endpoint has taken something else."""
        source = parcel.span.source
        evidence, last = self._evidence[source], suspects[-1][1]
        self._require_health(parcel, last)
        if not evidence.taken and evidence.doubtful + len(suspects) > MOST_DOUBTFUL_REFUSALS:
            raise Outage(f"it has refused every row of `{source}`: {self._reason(last)}")
        replies = [(row, self._offer(source, [row], self._packer.body([row]), is_test=True)) for row, _ in suspects]
        refusals = [Refusal(row.values, self._reason(reply)) for row, reply in replies if reply]
        evidence.doubtful += len(refusals)
        return refusals

    def _require_health(self, parcel: Parcel, refusal: Reply) -> None:
        source = parcel.span.source
        if self._evidence[source].took_the_latest:
            return
        taken = self._evidence[source].taken
        rows = [taken] if taken else []
        if (rows or self._packer.format != "object") and self._offer(source, rows, self._packer.body(rows), True):
            if not taken and self._takes_a_later_row(parcel):
                return
            control = "a row that it took before" if taken else "a request with no rows"
            raise Outage(f"it refuses rows of `{source}`, and even {control}: {self._reason(refusal)}")

    def _takes_a_later_row(self, parcel: Parcel) -> bool:
        """Some endpoints refuse an empty list, and a parcel that can grow no more may have only bad rows."""
        if not (later := parcel.following()) or not (page := next(later.pages(), None)):
            return False
        rows = list(json_rows(later.columns, page))[:MOST_DOUBTFUL_REFUSALS]
        return any(not self._offer(later.span.source, [row], self._packer.body([row]), is_test=True) for row in rows)

    def _offer(self, source: str, rows: list[Row], body: bytes, is_test: bool = False) -> Reply | None:
        """Gives the reply if it blames the rows. A test has a new key, as a remembered answer would prove nothing."""
        gateway, named = quote(self._setup.gateway, safe=""), quote(source, safe="")
        digest = hashlib.sha256(b"".join(row.json for row in rows)).digest()
        headers = {
            "Content-Type": "application/x-ndjson" if self._packer.format == "lines" else "application/json",
            "Idempotency-Key": str(uuid.uuid4() if is_test else uuid.UUID(bytes=digest[:16], version=4)),
            "X-Gateway": gateway,
            "X-Gateway-From": named,
            **({"Content-Encoding": "gzip"} if self._packer.compresses else {}),
            **self._login,
        }
        url = self._template.replace("{gateway}", gateway).replace("{from}", named)
        reply = self._web.request("POST", url, body, headers)
        self._evidence[source].took_the_latest = reply.status < HTTPStatus.MULTIPLE_CHOICES
        if reply.status in _ABOUT_THE_ROWS:
            return reply
        if reply.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise Outage(status_in_words(reply.status) + _REMEDIES.get(reply.status, ""), retry_after(reply))
        if rows:
            self._evidence[source].taken = min(rows, key=lambda row: len(row.json))
        return None

    def _reason(self, reply: Reply) -> str:
        text = reply.body[: 2**16].decode(errors="replace")
        for secret in sorted(self._secrets(), key=len, reverse=True):
            text = text.replace(secret, "…").replace(secret.replace("/", "\\/"), "…")
        excerpt = "".join(filter(str.isprintable, " ".join(text.split())[:_LONGEST_EXCERPT]))
        return status_in_words(reply.status) + (f": {excerpt}" if excerpt else "")

    def _secrets(self) -> set[str]:
        """Servers repeat what they were sent."""
        parts = urlsplit(self._template)
        secrets = {part for part in parts.path.split("/") if len(part) >= _SHORTEST_SECRET_IN_URL}
        secrets |= {pair.partition("=")[2] or pair for pair in parts.query.split("&")}
        secrets |= {*map(unquote, secrets), *self._login.values()}
        secrets |= {value.rpartition(" ")[2] for value in self._login.values()}
        if self._setup.config.username is not None:
            secrets.add(base64.b64decode(self._login["Authorization"].split()[1]).decode().partition(":")[2])
        return secrets - {""}


def _check_login(setup: Setup) -> None:
    config = setup.config
    for name, value in config.headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise wrong(setup, "headers", "a name holds a space, a colon or the like", 'Write { Name = "value" }.')
        if not value.get_secret_value().isprintable():
            raise wrong(setup, "headers", f"`{name}` holds a line break or another control character")
        if name.lower() in _OWN_HEADERS:
            raise wrong(setup, "headers", f"`{name}` is set by the gateway")
    check_password(setup, config.username is not None)
    if ":" in (config.username or ""):
        raise wrong(setup, "username", "it cannot hold a colon")
    has_token, has_header = bool(config.token or config.token_file), "authorization" in map(str.lower, config.headers)
    if (config.username is not None) + has_token + has_header > 1:
        fix = "Keep one of `username`, `token` and an Authorization header."
        raise wrong(setup, "headers" if has_header else "username", "there are two ways to log in", fix)

"""What is known of a route besides its handler."""

from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from aiohttp import web

from gateway.access.roles import Role

JSON = "application/json"


class Routes(Protocol):
    def add_to(self, router: web.UrlDispatcher) -> None:
        """Each of them needs a line in `catalog.py`, or only an admin may use it."""


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    # None if it needs no token.
    role: Role | None
    summary: str
    # A type that msgspec can describe, if the answer is JSON.
    answer: Any = None
    # Its name in the audit trail, if it changes anything.
    action: str | None = None
    body: type[msgspec.Struct] | None = None
    query: type[msgspec.Struct] | None = None
    # The body is a file, which http.max_body_size does not limit.
    is_upload: bool = False
    # The media types of an answer that is not JSON.
    gives: tuple[str, ...] = ()

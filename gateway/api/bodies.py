"""Requests' bodies. Each has a limit, and so have all that are in memory together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import hdrs, web

from gateway.daemon.runner import Unavailable

# All that a stranger may send. One so small is never turned away.
SMALL_BODY = 16 * 2**10
_ALL_BODIES = 32 * 2**20
_SECONDS_OF_SILENCE = 60


class Bodies:
    def __init__(self, max_body_size: int) -> None:
        self._room = max(_ALL_BODIES, 2 * max_body_size)
        self.turned_away = 0

    @staticmethod
    def is_small(request: web.Request) -> bool:
        """Whether that is known beforehand."""
        headers = request.headers
        is_plain = hdrs.CONTENT_ENCODING not in headers and hdrs.TRANSFER_ENCODING not in headers
        return is_plain and (request.content_length or 0) <= SMALL_BODY

    @asynccontextmanager
    async def holding(self, request: web.Request, limit: int) -> AsyncIterator[None]:
        """Within it, `request.read()` has the body."""
        body, size = bytearray(), 0
        try:
            while chunk := await _next_chunk(request):
                size, self._room = size + len(chunk), self._room - len(chunk)
                if size > limit:
                    raise web.HTTPRequestEntityTooLarge(limit, size)
                if size > SMALL_BODY and self._room < 0:
                    self.turned_away += 1
                    raise Unavailable("too many large bodies are being read")
                body += chunk
                # A compressed body never has to wait for the network.
                await asyncio.sleep(0)
            request._read_bytes = bytes(body)
            body.clear()
            yield
        finally:
            self._room += size
            body.clear()


async def _next_chunk(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_SECONDS_OF_SILENCE):
            return await request.content.readany()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None

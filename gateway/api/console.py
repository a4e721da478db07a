"""The console's files. Only those that the package lists can be asked for, so no path leads anywhere else."""

import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from gateway.api.origins import HEADERS

FOLDER = Path(__file__).parent.parent / "console"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# With this the browser refuses to take any text for markup.
_POLICY = HEADERS["Content-Security-Policy"] + "; require-trusted-types-for 'script'"
# A browser asks each time whether its copy is current, so an upgrade shows at once.
_HEADERS = {"Cache-Control": "no-cache", "Content-Security-Policy": _POLICY}


class _File(NamedTuple):
    content: bytes
    kind: str
    tag: str


class ConsoleRoutes:
    def add_to(self, router: web.UrlDispatcher) -> None:
        router.add_get("/", self._serve)
        router.add_get("/console/{file:.+}", self._serve)

    async def _serve(self, request: web.Request) -> web.Response:
        path = request.match_info.get("file")
        if path == "index.html" or (file := _files().get(path or "index.html")) is None:
            raise web.HTTPNotFound
        headers = _HEADERS | {"ETag": f'"{file.tag}"'}
        if any(each.value == file.tag for each in request.if_none_match or ()):
            return web.Response(status=304, headers=headers)
        return web.Response(body=file.content, content_type=file.kind, charset="utf-8", headers=headers)


@cache
def _files() -> dict[str, _File]:
    """All at once, so that a page never mixes two versions."""
    contents = {file: file.read_bytes() for file in FOLDER.rglob("*") if file.suffix in _TYPES}
    return {
        file.relative_to(FOLDER).as_posix(): _File(content, _TYPES[file.suffix], hashlib.sha256(content).hexdigest())
        for file, content in contents.items()
    }

"""What keeps other origins' pages out. There are no cookies and no CORS grants, so this is the second line."""

from aiohttp import web

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; font-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def is_foreign(request: web.Request) -> bool:
    """A reverse proxy may have ended TLS, so a plain request may come from an https:// page."""
    if (origin := request.headers.get("Origin")) is None:
        return False
    scheme, _, host = origin.lower().partition("://")
    if scheme not in ("https", request.scheme):
        return True
    port = _USUAL_PORTS[scheme]
    return host.removesuffix(port) != request.headers.get("Host", "").lower().removesuffix(port)


def own_origin(request: web.Request) -> str:
    """As the caller reaches the gateway."""
    return request.headers.get("Origin") or f"{request.scheme}://{request.host}"


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Unless the handler has set its own."""
    for name, value in HEADERS.items():
        response.headers.setdefault(name, value)

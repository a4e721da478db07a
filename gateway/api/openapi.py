"""The catalog of routes as an OpenAPI 3.1 description, with one site's streams and their fields."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from gateway import __version__
from gateway.api.answers import Error, Object
from gateway.api.catalog import EVENTS, ROUTES, WEBSOCKET
from gateway.api.route import JSON, Route
from gateway.api.stream_schemas import answer_schema, event_content
from gateway.core.site import Site

_ERRORS = {
    "400": "A name, the query, the body or the configuration is wrong.",
    "401": "The token is missing, wrong, revoked or expired.",
    "403": "The token's role is too low, or the request comes from another origin's page.",
    "404": "There is no such thing.",
    "413": "The body is too large.",
    "422": "It was understood, and cannot be done.",
    "503": "The gateway cannot see to it now. Try again.",
}
_ABOUT = "Each operation names the least role that it needs: read, then operate, then admin."

_Describe = Callable[[Any], Object]


def description(site: Site) -> Object:
    shapes = [Error, *(shape for route in ROUTES for shape in (route.answer, route.body) if shape)]
    schemas, components = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")

    def describe(shape: Any) -> Object:
        return schemas[shapes.index(shape)]

    paths: dict[str, Object] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, route.path, describe)
    for name in site.streams:
        path = EVENTS.path.format(name=name)
        paths[path] = {"post": _for_stream(_operation(EVENTS, path, describe), site, name)}
    errors = {
        code: {"description": text, "content": {JSON: {"schema": describe(Error)}}} for code, text in _ERRORS.items()
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "edge-gateway", "version": __version__, "description": _ABOUT},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": errors,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, path: str, describe: _Describe) -> Object:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    operation: Object = {
        "operationId": _operation_id(route, path),
        "summary": route.summary,
        "description": f"Needs the role {route.role}." if route.role else "Needs no token.",
        "security": [{"token": [route.role]}] if route.role else [],
        "parameters": parameters + _query_parameters(route),
        "responses": _responses(route, describe),
    }
    if route.body:
        is_required = any(field.required for field in msgspec.structs.fields(route.body))
        operation["requestBody"] = {"required": is_required, "content": {JSON: {"schema": describe(route.body)}}}
    elif route.is_upload or route is EVENTS:
        operation["requestBody"] = {"required": True, "content": {"application/octet-stream": {}}}
    return operation


def _operation_id(route: Route, path: str) -> str:
    if route is EVENTS and path != route.path:
        return f"send_{path.rpartition('/')[2]}"
    return "_".join([route.method.lower(), *(re.findall(r"\w+", path.removeprefix("/v1")) or ["console"])])


def _query_parameters(route: Route) -> list[Object]:
    if not route.query:
        return []
    schema = msgspec.json.schema(route.query)["$defs"][route.query.__name__]
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": _without_null(each)}
        for name, each in schema["properties"].items()
    ]


def _without_null(schema: Object) -> Object:
    """A query has no null: the parameter is left out."""
    others = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    return schema if not others else others[0] if len(others) == 1 else {"anyOf": others}


def _responses(route: Route, describe: _Describe) -> Object:
    content = {JSON: {"schema": describe(route.answer)}} if route.answer else {kind: {} for kind in route.gives}
    responses: Object = {"200": {"description": "Done.", "content": content}}
    if route is WEBSOCKET:
        how = "A browser offers the subprotocols `edge-gateway` and `bearer.` followed by the token in base64url."
        responses = {"101": {"description": f"The WebSocket is open. {how}"}}
    if route is EVENTS:
        responses["202"] = {"description": "Stored, and held while the stream is paused.", "content": {JSON: {}}}
    codes = set(_ERRORS) if route.role or route.action else {"403", "404"}
    if route.method == "GET":
        codes.discard("413")
    if "{" not in route.path:
        codes.discard("404")
    responses |= {code: {"$ref": f"#/components/responses/{code}"} for code in sorted(codes)}
    if route.path == "/healthz":
        responses["503"] = {"description": "Nothing is being acknowledged.", "content": content}
    return responses


def _for_stream(operation: Object, site: Site, name: str) -> Object:
    stream, answer = site.streams[name], answer_schema(site, name)
    if not stream.takes_lists:
        answer = {"anyOf": [answer, {"type": "array", "items": {"anyOf": [answer, {"$ref": _ERROR}]}}]}
    operation["summary"] = f"Post to the stream {name}"
    operation["requestBody"]["content"] = event_content(stream)
    operation["responses"]["200"] = {"description": "Decided and on disk.", "content": {JSON: {"schema": answer}}}
    return operation


_ERROR = "#/components/schemas/Error"

"""The catalog of routes: against the router, the guard, and OpenAPI's own schema."""

import json
import re
import sys

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from gateway.access.roles import ROLES
from gateway.api.catalog import ROUTES, pattern_of
from hil.harness import Gateway
from tests.access.support import SITE, ask, make_token, trail

# The real daemon, which also tells what its router holds, and has one route that the catalog lacks.
TELLING = """
from aiohttp import web
from gateway.cli.main import main

async def unlisted(request):
    return web.json_response({})

def runner(app, real=web.AppRunner, **options):
    import json, os
    with open(os.environ["ROUTES"], "w") as file:
        json.dump([(each.method, each.resource.canonical) for each in app.router.routes()], file)
    app.router.add_post("/v1/unlisted", unlisted)
    return real(app, **options)

web.AppRunner = runner
main()
"""


@pytest.fixture(scope="module")
def telling(tmp_path_factory):
    folder = tmp_path_factory.mktemp("telling")
    gateway = Gateway(folder, SITE, {"ROUTES": str(folder / "routes.json")})
    gateway.command = [sys.executable, "-c", TELLING]
    with gateway:
        gateway.tokens = {role: make_token(gateway, role, role) for role in ROLES}
        yield gateway
        assert "Traceback" not in gateway.log, gateway.log


@pytest.fixture(scope="module")
def described(telling):
    return ask(telling, "GET /v1/openapi.json").json


def line_of(route):
    return f"{route.method} {re.sub(r'{[a-z]+}', 'nothing', route.path)}"


def test_the_router_and_the_catalog_name_the_same_routes(telling):
    routed = json.loads((telling.folder / "routes.json").read_text())
    listed = sorted((route.method, pattern_of(route.path)) for route in ROUTES)
    assert sorted((method, pattern_of(path)) for method, path in routed if method != "HEAD") == listed


def test_each_route_refuses_each_lesser_role_and_no_other(telling):
    for route in ROUTES:
        statuses = [ask(telling, line_of(route), token=each).status for each in ("", *telling.tokens.values())]
        refused = [401, *[403] * ROLES.index(route.role)] if route.role else []
        assert statuses[: len(refused)] == refused, route
        assert not {401, 403, 500} & set(statuses[len(refused) :]), route


def test_all_that_is_not_a_read_is_audited():
    unaudited = {route.path for route in ROUTES if route.method != "GET" and not route.action}
    assert unaudited == {"/v1/streams/{name}", "/v1/sql", "/v1/rules/preview"}


def test_a_route_that_the_catalog_lacks_is_for_admins_and_audited(telling):
    assert [ask(telling, "POST /v1/unlisted", token=each).status for each in telling.tokens.values()] == [403, 403, 200]
    assert trail(telling, 1)[0]["action"] == "POST /v1/unlisted"


def test_the_description_is_valid_and_the_command_prints_it_too(telling, described):
    OpenAPIV31SpecValidator(described).validate()
    assert described["paths"]["/v1/reload"]["post"]["security"] == [{"token": ["admin"]}]
    assert json.loads(telling.cli("openapi").stdout) == described


def fits(described, value, part):
    if "$ref" in part:
        part = described["components"]["responses"][part["$ref"].rpartition("/")[2]]
    schema = part["content"]["application/json"]["schema"] | {"components": described["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def test_a_streams_fields_are_described(telling, described):
    operation = described["paths"]["/v1/streams/readings"]["post"]
    good = {"pump": "p", "n": 7, "at": "2026-01-01T00:00:00Z", "tank": {"levels": [0, 1.5]}}
    for event in (good, [good], {"n": 1}, {"pump": "p"}, good | {"n": 1.5}, good | {"tank": {"levels": [0, "x"]}}):
        answer = ask(telling, "POST /v1/streams/readings", event)
        assert fits(described, event, operation["requestBody"]) == (answer.status == 200), event
        assert fits(described, answer.json, operation["responses"][str(answer.status)])
    assert not fits(described, {"doubled": [{"twice": "x"}]}, operation["responses"]["200"])
    assert list(described["paths"]["/v1/streams/lines"]["post"]["requestBody"]["content"]) == ["text/csv"]


def test_real_answers_are_as_described(telling, described):
    telling.post("readings", [{"pump": "p", "n": 9}, {}])
    names = {"streams": "readings", "history": "readings?key=p", "tables": "notes", "alarms": "high", "tokens": "new"}
    bodies = {"/v1/tokens": {"name": "new", "role": "read"}, "/v1/tables/{name}": b"name,text\na,b\n"}
    done = 0
    for route in [route for route in ROUTES if route.answer]:
        path = route.path.format(name=names.get(route.path.removeprefix("/v1/").partition("/")[0], "nothing"))
        answer = ask(telling, f"{route.method} {path}", bodies.get(route.path))
        responses = described["paths"][route.path][route.method.lower()]["responses"]
        assert fits(described, answer.json, responses[str(answer.status)]), (route, answer.json)
        done += answer.status == 200
    assert done >= 20

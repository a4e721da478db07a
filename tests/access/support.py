import http.client
import json
import socket
from contextlib import closing
from typing import NamedTuple

SITE = """
limits = { query_time = "2s", query_rows = 50000, query_memory = "48MiB" }

[streams.readings]
topic = "in/{pump}"
[streams.readings.fields]
n = { type = "int", required = true }
at = "time"
level = { type = "float", path = "tank.levels[1]" }
[streams.lines]
format = "csv"
fields = { n = "int" }
[tables.notes]
columns = "name TEXT PRIMARY KEY, text TEXT"
[pipelines.high]
sql = "SELECT pump, n, at, n > 5 AS is_high FROM readings"
alarm = { key = "pump", when = "n > 5" }
[pipelines.doubled]
sql = "SELECT 2 * n AS twice FROM high"
"""


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def owner(gateway):
    return (gateway.data_dir / "token").read_text()


def connect(gateway):
    return http.client.HTTPConnection("127.0.0.1", gateway.http_port, timeout=20)


def ask(gateway, line, body=None, token=None, headers=(), connection=None):
    """`line` is such as "GET /v1/status". The token is the owner's, unless one is given; "" is none."""
    token = owner(gateway) if token is None else token
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | dict(headers)
    with closing(connect(gateway)) as own:
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        (connection or own).request(*line.split(), content, headers)
        response = (connection or own).getresponse()
        return Answer(response.status, response.headers, response.read())


def make_token(gateway, name, role, **more):
    return ask(gateway, "POST /v1/tokens", {"name": name, "role": role, **more}).json["token"]


def make_link(gateway, token=None, **body):
    return ask(gateway, "POST /v1/session/links", body, token).json["code"]


def sign_in(gateway, code):
    return ask(gateway, "POST /v1/session", {"code": code}, "")


def works(gateway, token):
    return ask(gateway, "GET /v1/session", token=token).status == 200


def trail(gateway, limit=100):
    return ask(gateway, f"GET /v1/audit?limit={limit}").json


def raw(gateway, content=b""):
    connection = socket.create_connection(("127.0.0.1", gateway.http_port), timeout=20)
    connection.sendall(content)
    return connection


def until_closed(connection):
    """All that comes. It times out if the gateway keeps the connection."""
    content = b""
    with connection:
        try:
            while piece := connection.recv(2**16):
                content += piece
        except ConnectionResetError:
            pass
    return content

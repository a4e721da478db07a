"""Subscribers, as a user would write them."""

import http.client
import json
import socket
from contextlib import ExitStack
from urllib.parse import urlencode

from websockets.sync.client import connect


def bearer(gateway):
    return {"Authorization": f"Bearer {(gateway.data_dir / 'token').read_text()}"}


class Copy:
    """What a snapshot and changes add up to."""

    def __init__(self):
        self.rows, self.cursor, self.is_ready, self.messages = {}, None, False, []

    def take(self, message):
        assert message["type"] != "error", message
        self.messages.append(message)
        if message["type"] == "snapshot":
            self.key, self.rows, self.cursor, self.is_ready = message["key"], {}, None, False
        for row in message.get("deleted", ()):
            self.rows.pop(self._key(row), None)
        self.rows |= {self._key(row): row for row in message.get("rows", ())}
        self.cursor = message.get("cursor", self.cursor)
        self.is_ready |= message["type"] == "ready"

    def count(self, kind):
        return sum(each["type"] == kind for each in self.messages)

    def values(self, *columns):
        return sorted(tuple(row[name] for name in columns) for row in self.rows.values())

    def _key(self, row):
        return tuple(row[name] for name in self.key)


class WebSocket(ExitStack):
    def __init__(self, gateway, buffer=None):
        super().__init__()
        raw = socket.socket()
        if buffer:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        raw.connect(("127.0.0.1", gateway.http_port))
        url = f"ws://127.0.0.1:{gateway.http_port}/v1/live"
        self.socket = self.enter_context(
            connect(url, sock=raw, additional_headers=bearer(gateway), max_queue=1, close_timeout=0)
        )
        self.copies = {}

    def subscribe(self, source, name=None, copy=None, **wanted):
        self.socket.send(json.dumps({"subscribe": name or source, "from": source} | wanted))
        self.copies[name or source] = copy or Copy()
        return self.copies[name or source]

    def receive(self, seconds=30):
        return json.loads(self.socket.recv(seconds))

    def read(self, seconds=30):
        message = self.receive(seconds)
        self.copies[message["id"]].take(message)
        return message

    def until(self, condition):
        while not condition():
            self.read()


class Events:
    """Server-sent ones. Like a browser, it remembers the last id."""

    def __init__(self, gateway, source, copy=None, last_id=None, **wanted):
        self.copy, self.last_id = copy or Copy(), last_id
        self._connection = http.client.HTTPConnection("127.0.0.1", gateway.http_port, timeout=30)
        headers = bearer(gateway) | ({"Last-Event-ID": last_id} if last_id else {})
        self._connection.request("GET", f"/v1/live/{source}?{urlencode(wanted, doseq=True)}", headers=headers)
        self._response = self._connection.getresponse()
        assert self._response.headers["Content-Type"] == "text/event-stream", self._response.read()

    def close(self):
        self._response.close()
        self._connection.close()

    def read(self):
        fields = dict(line[:-1].decode().split(": ", 1) for line in iter(self._response.readline, b"\n"))
        self.last_id = fields.get("id", self.last_id)
        self.copy.take(json.loads(fields["data"]))

    def until(self, condition):
        while not condition():
            self.read()

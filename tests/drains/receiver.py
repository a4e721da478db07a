"""An HTTP endpoint that keeps the rows it takes."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


class Request(NamedTuple):
    path: str
    headers: Any
    body: bytes
    rows: list


class Receiver(ThreadingHTTPServer):
    """`answer(request)` gives a status, or a status, headers and a body. Above `largest`, it reads no body."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.requests, self.taken = [], []
        self.answer, self.largest, self.too_large = (lambda request: 200), None, 0
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests cut connections on purpose."""

    def rows(self):
        return [row for request in self.taken for row in request.rows]


def decode(body):
    """The rows of a message in any format."""
    text = gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body
    return json.loads(text) if text[:1] == b"[" else [json.loads(line) for line in text.splitlines()]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, size = self.server, int(self.headers["Content-Length"])
        if server.largest is not None and size > server.largest:
            server.too_large += 1
            self._reply(413, {"Connection": "close"}, b"too large")
            return
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        request = Request(self.path, self.headers, body, decode(body))
        server.requests.append(request)
        answer = server.answer(request)
        status, headers, text = answer if isinstance(answer, tuple) else (answer, {}, b"")
        if status < 300:
            server.taken.append(request)
        self._reply(status, headers, text)

    def _reply(self, status, headers, text):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass

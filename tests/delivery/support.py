"""A publisher's key and bundles, and a web server that gives what it is told to."""

import hashlib
import os
import ssl
import subprocess
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gateway.bundles import keys
from hil.harness import COMMAND, wait_until
from tests.lifecycle import support as models


@cache
def _made(version):
    return models.bundle(models.times(version), version)


class Owner:
    """Version N multiplies by N."""

    def __init__(self, file):
        file.write_bytes(keys.new_private_key())
        self._file, self.trust = file, f'trusted_keys = "{keys.public_key(file)}"'

    def bundle(self, version):
        return keys.signed(_made(version), self._file).to_bytes()

    def site(self, updates="", **more):
        return models.site(f"{self.trust}\n{updates}", **more)


def unsigned(version):
    return _made(version).to_bytes()


def goes_live(gateway, version):
    wait_until(lambda: models.state(gateway)["live"] == str(version), f"version {version}", 90)
    assert models.scores(gateway, 1) == [version]


def says(gateway, words):
    wait_until(lambda: words in (models.state(gateway)["fetching"] or ""), words, 90)


def reload(gateway, config):
    gateway.file.write_text(config)
    assert gateway.request("/v1/reload", {})[0] == 200


class Web:
    """`content` is served with an ETag. Set `answer` to a function of the handler to do otherwise."""

    def __init__(self, certificates=None):
        self.content, self.answer, self.requests, self.downloads = None, None, [], 0
        web = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                web.requests.append((self.path, self.headers))
                (web.answer or web.serve)(self)

            do_POST = do_GET

            def reply(self, status, body=b"", headers=None, is_framed=True):
                self.send_response(status)
                for name, value in (({"Content-Length": len(body)} if is_framed else {}) | (headers or {})).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # a gateway may hang up
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"http{'s' * bool(certificates)}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def serve(self, handler):
        if (content := self.content) is None:
            handler.reply(404)
        elif handler.headers["If-None-Match"] == etag(content):
            handler.reply(304)
        else:
            self.downloads += 1
            handler.reply(200, content, {"ETag": etag(content)})

    def is_asked(self, times=3):
        wanted = len(self.requests) + times
        wait_until(lambda: len(self.requests) >= wanted, "more requests", 90)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def etag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


def push_command(folder, content, *arguments):
    (folder / "new.bundle").write_bytes(content)
    return [*COMMAND, "model", "push", folder / "new.bundle", *arguments]


def gateway_push(folder, content, *arguments, **env):
    """In a folder with no site."""
    command = push_command(folder, content, *arguments)
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done

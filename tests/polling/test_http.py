import base64
import gzip
import ssl
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gateway.config.load import load_settings
from gateway.core.site import Site
from gateway.errors import ConfigError
from gateway.sources.catalog import check_source
from hil.harness import free_port, wait_until
from tests.certificates import make_certificates
from tests.polling.support import await_alarms, await_problem, state

GOOD = (200, {}, b'{"site": "a", "items": [{"n": 1}, {"n": 2}]}')


class Endpoint:
    """`answer(request)` gives a status, headers and a body; or bytes to send as they are."""

    def __init__(self, answer=lambda request: GOOD, tls=None, port=0):
        self.answer, self.requests, self.stopped, endpoint = answer, [], threading.Event(), self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                endpoint.requests.append(self)
                if not isinstance(body := endpoint.answer(self), bytes):
                    status, headers, body = body
                    self.send_response(status)
                    for name, value in ({"Content-Length": len(body)} | headers).items():
                        self.send_header(name, value)
                    with suppress(OSError):
                        self.end_headers()
                with suppress(OSError):
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()


def source(name, url, keys=""):
    return f'[sources.{name}]\nkind = "http"\nurl = "{url}/now?key=hush"\npoll = "20ms"\n{keys}\n'


def config(url, keys=""):
    stream = '[streams.items]\nsource = "api"\nexplode = "items"\nid = "n"\nfields = { n = "int" }\n'
    return source("api", url, keys) + stream


def await_items(gateway):
    wait_until(lambda: gateway.sql("SELECT n FROM items ORDER BY n") == [(1,), (2,)])


def keeps_secrets(gateway):
    return "hush" not in gateway.log + str(gateway.status())


def test_each_body_goes_to_every_stream_and_past_the_environments_proxy(start, own):
    endpoint, proxy = own(Endpoint()), own(Endpoint())
    keys = 'username = "me"\npassword = "hush"\nheaders = { X-Key = "hush too" }'
    text = config(endpoint.url, keys) + '[streams.sites]\nsource = "api"\nfields = { site = "text" }'
    gateway = start(text, http_proxy=proxy.url, HTTP_PROXY=proxy.url, no_proxy="", NO_PROXY="")
    await_items(gateway)
    wait_until(lambda: len(gateway.sql("SELECT 1 FROM sites WHERE site = 'a'")) > 2)
    request = endpoint.requests[0]
    assert (request.path, request.headers["X-Key"]) == ("/now?key=hush", "hush too")
    assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"me:hush").decode()
    assert state(gateway, "api")["url"] == f"{endpoint.url}/now"
    assert keeps_secrets(gateway) and not proxy.requests
    assert gateway.stop() == 0


def test_a_proxy_is_used_when_it_is_named(start, own):
    endpoint, proxy = own(Endpoint()), own(Endpoint())
    await_items(start(config(endpoint.url, f'proxy = "{proxy.url}"')))
    assert proxy.requests[0].path.startswith(endpoint.url) and not endpoint.requests


def test_each_fault_shows_its_cause_and_no_secret_and_then_heals(start, own):
    port, elsewhere = free_port(), own(Endpoint())
    gateway = start(config(f"http://127.0.0.1:{port}", 'token = "hush"\ntimeout = "500ms"'))
    await_alarms(gateway, "api")
    await_problem(gateway, "cannot connect: Connection refused", "api")
    endpoint = own(Endpoint(lambda request: b"", port=port))
    faults = {
        "closed the connection": lambda request: b"",
        "HTTP 500 Internal Server Error": lambda request: (500, {"Retry-After": "soon"}, b"hush"),
        "not valid HTTP": lambda request: b"hush\r\n\r\n",
        "broke off": lambda request: (200, {"Content-Length": 1000}, GOOD[2]),
        "another origin": lambda request: (302, {"Location": elsewhere.url + request.path}, b""),
        "cannot be decompressed": lambda request: (200, {"Content-Encoding": "gzip"}, b"hush" * 10),
        "more than 5 times": lambda request: (307, {"Location": request.path}, b""),
        "no whole answer within 0.5 s": lambda request: endpoint.stopped.wait() and b"",
    }
    for words, endpoint.answer in faults.items():
        await_problem(gateway, words, "api")
        assert keeps_secrets(gateway)
    assert not gateway.sql("SELECT 1 FROM items") and not elsewhere.requests
    endpoint.answer = lambda request: GOOD if request.path == "/new" else (301, {"Location": "/new"}, b"")
    await_items(gateway)
    await_alarms(gateway)
    assert endpoint.requests[-1].headers["Authorization"] == "Bearer hush"


def test_a_body_is_read_only_up_to_the_limit_also_when_it_is_compressed(start, own):
    exact, packed = GOOD[2].ljust(100_000), {"Content-Encoding": "gzip"}
    large = gzip.compress(GOOD[2].ljust(20_000_000))
    endpoint = own(Endpoint(lambda request: (200, packed, large)))
    gateway = start(config(endpoint.url) + '[limits]\nevent_size = "100kB"')
    assert "limits.event_size" in wait_until(lambda: gateway.sql("SELECT reason FROM rejects"))[0][0]
    assert len(large) < 100_000 and not gateway.sql("SELECT 1 FROM items")
    endpoint.answer = lambda request: (200, packed, gzip.compress(exact))
    await_items(gateway)


def test_retry_after_is_honoured_in_seconds_and_as_a_date(start, own):
    waits = {"seconds": "600", "date": formatdate(time.time() + 600, usegmt=True)}
    busy = {name: own(Endpoint(lambda _, wait=wait: (429, {"Retry-After": wait}, b""))) for name, wait in waits.items()}
    gateway = start("".join(source(name, each.url) for name, each in busy.items()) + config(own(Endpoint()).url))
    for name in busy:
        await_problem(gateway, "as it asks", name)
    polls = state(gateway, "api")["polls"]
    wait_until(lambda: state(gateway, "api")["polls"] > polls + 15)
    assert [len(each.requests) for each in busy.values()] == [1, 1]


def test_tls_both_ways_and_a_token_that_is_renewed(start, own, tmp_path):
    make_certificates(tmp_path, ["me"])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    tls.verify_mode = ssl.CERT_REQUIRED
    url = own(Endpoint(lambda it: GOOD if it.headers["Authorization"] == "Bearer new" else (401, {}, b""), tls)).url
    (tmp_path / "token").write_text("hush\n")
    files = {"ca": "ca.pem", "cert": "me.pem", "key": "me.key", "token_file": "token"}
    gateway = start(source("wary", url) + config(url, "\n".join(f'{k} = "{tmp_path / v}"' for k, v in files.items())))
    await_problem(gateway, "certificate is not trusted", "wary")
    await_problem(gateway, "HTTP 401", "api")
    (tmp_path / "token").write_text("new\n")
    await_items(gateway)
    assert keeps_secrets(gateway)


@pytest.mark.parametrize(
    ("url", "keys", "words"),
    [
        ("http://me:hush@127.0.0.1", "", "holds credentials"),
        ("ftp://127.0.0.1", "", "not such an address"),
        ("http://127.0.0.1:hush", "", "not such an address"),
        ("http://127.0.0.1", 'headers = { A = "hush\\r\\nB: c" }', "line break"),
        ("http://127.0.0.1", 'token = "hush\\nhush"', "one line"),
        ("http://127.0.0.1", 'token = "hush"\nusername = "me"', "two ways"),
        ("http://127.0.0.1", 'password = "hush"', "without `username`"),
        ("http://127.0.0.1", 'token_file = "absent"', "token_file: cannot read"),
        ("http://127.0.0.1", 'ca = "ca.pem"', "not TLS"),
    ],
)
def test_bad_settings_are_refused_without_being_quoted(tmp_path, url, keys, words):
    (tmp_path / "gateway.toml").write_text(config(url, keys))
    with pytest.raises(ConfigError) as caught:
        check_source("api", Site(load_settings(tmp_path / "gateway.toml")))
    assert words in str(caught.value) and "hush" not in caught.value.cause + caught.value.fix

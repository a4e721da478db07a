import json
import subprocess
import sys
import time
from email.utils import formatdate
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gateway.config.fetching import FetchKeys
from gateway.lifecycle.fetching.s3 import object_address
from hil.harness import free_port, wait_until
from tests.delivery.support import etag, goes_live, reload, says, unsigned
from tests.lifecycle.support import act, launched, scores, state


def test_https_with_a_token_downloads_each_bundle_once(site, owner, web, certificates):
    server = web(certificates)
    server.content = owner.bundle(2)
    keys = f'url = "{server.url}/m?sig=hush%2Fhush"\npoll = "50ms"\nca = "{certificates}/ca.pem"\ntoken_file = "t"'
    gateway = site(owner.site(keys))
    (gateway.folder / "t").write_text("hush-token\n")
    goes_live(launched(gateway), 2)
    path, headers = server.requests[0]
    assert (path, headers["Authorization"]) == ("/m?sig=hush%2Fhush", "Bearer hush-token")

    # What was taken back does not return, even after a restart.
    server.is_asked()
    assert act(gateway, "rollback")["live"] == "1"
    gateway.stop()
    gateway.start()
    server.is_asked()
    assert (server.downloads, scores(gateway, 1)) == (1, [1])
    assert state(gateway)["fetching"] == f"{server.url}/m: up to date"

    server.content = unsigned(3)
    says(gateway, "refused: it is not signed")
    server.is_asked()
    assert (server.downloads, state(gateway)["refusals"]) == (2, 1)

    (gateway.folder / "t").write_text("hush-renewed")
    server.content = owner.bundle(3)
    goes_live(gateway, 3)
    server.is_asked()
    assert server.requests[-1][1]["Authorization"] == "Bearer hush-renewed"
    kept = "".join(file.read_text() for file in gateway.data_dir.glob("models/m/*.json"))
    assert "hush" not in gateway.log + json.dumps(state(gateway)) + kept


def test_faults_of_the_link_and_the_box_are_not_refusals(site, owner, web):
    server, content, asked_at = web(), owner.bundle(2), []
    tag = {"ETag": etag(content)}
    server.answer = lambda request: request.reply(200, content[:-9], tag | {"Content-Length": len(content)})
    gateway = launched(site(config := owner.site(f'url = "{server.url}/m"\npoll = "50ms"')))
    says(gateway, "the body broke off, or")

    server.answer = lambda request: request.reply(200, content[:-9], tag, is_framed=False)
    reload(gateway, config)
    says(gateway, "the body broke off; trying again")

    server.answer = lambda request: (asked_at.append(time.monotonic()), request.reply(503, b"", {"Retry-After": 2}))
    says(gateway, "HTTP 503 Service Unavailable; waiting 2 s")
    wait_until(lambda: len(asked_at) > 1)
    assert asked_at[1] - asked_at[0] >= 2

    (obstacle := gateway.data_dir / "models/m/.state.json.new").mkdir()
    server.content, server.answer = content, None
    reload(gateway, config)
    says(gateway, "cannot write to")
    obstacle.rmdir()
    goes_live(gateway, 2)
    assert state(gateway)["refusals"] == 0


def test_an_oversized_bundle_is_refused_until_a_reload_allows_it(site, owner, web):
    server, small = web(), '[limits]\nmodel_size = "100kB"'
    server.content = bytes(200_000)
    keys = f'url = "{server.url}/m"\npoll = "50ms"'
    gateway = launched(site(owner.site(keys, top=small)))
    says(gateway, "refused: it is over limits.model_size, 100,000 bytes")
    server.is_asked()
    assert (server.downloads, state(gateway)["refusals"]) == (1, 1)

    def endless(request):
        request.reply(200, is_framed=False)
        while True:
            request.wfile.write(bytes(2**16))

    server.answer = endless
    server.is_asked()
    assert state(gateway)["refusals"] == 1
    server.answer = None
    reload(gateway, owner.site(keys))
    says(gateway, "refused: it is not a bundle")


def test_a_reload_moves_and_removes_the_address(site, owner, web, certificates):
    first, second, store = web(), web(), web(certificates)
    # With no ETag and no time, it has to be downloaded each time. It is still checked only once.
    first.answer = lambda request: request.reply(200, unsigned(2))
    gateway = launched(site(owner.site(f'url = "{first.url}/m"\npoll = "50ms"')))
    says(gateway, "refused")
    first.is_asked()
    assert state(gateway)["refusals"] == 1

    changed = formatdate(time.time() - 60, usegmt=True)
    store.answer = lambda request: (
        request.reply(304)
        if request.headers["If-Modified-Since"] == changed
        else request.reply(200, owner.bundle(2), {"Last-Modified": changed})
    )
    second.answer = lambda request: request.reply(302, b"", {"Location": f"{store.url}/asset"})
    reload(gateway, owner.site(f'url = "{second.url}/m"\npoll = "50ms"'))
    says(gateway, "its certificate is not trusted")

    front = web(certificates)
    front.answer = second.answer
    keys = f'url = "{front.url}/m"\npoll = "50ms"\ntoken = "hush"\nca = "{certificates}/ca.pem"'
    reload(gateway, owner.site(keys))
    goes_live(gateway, 2)
    before = len(first.requests)
    store.is_asked()
    assert store.requests[-1][1]["If-Modified-Since"] == changed
    assert front.requests[-1][1]["Authorization"] == "Bearer hush"
    assert not any(headers["Authorization"] for _, headers in store.requests)
    assert len(first.requests) == before

    front.answer = lambda request: request.reply(302, b"", {"Location": f"{first.url}/m"})
    says(gateway, "another origin, which is not HTTPS")
    reload(gateway, owner.site())
    assert state(gateway)["fetching"] is None


@pytest.fixture
def s3(tmp_path):
    """A server's address, a client for it, and its log."""
    port, log = free_port(), tmp_path / "s3.log"
    with log.open("wb") as stream:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=stream, stderr=stream)
    try:
        wait_until(lambda: "Running on" in log.read_text(), "the S3 server", 90)
        endpoint = f"http://127.0.0.1:{port}"
        login = {"aws_access_key_id": "owner", "aws_secret_access_key": "secret", "region_name": "us-east-1"}
        yield endpoint, boto3.client("s3", endpoint_url=endpoint, **login), log
    finally:
        server.kill()
        server.wait()


def test_s3(site, owner, s3):
    endpoint, client, log = s3
    client.create_bucket(Bucket="fleet")
    keys = f'url = "s3://fleet/pumps/m 1+.bundle"\nendpoint = "{endpoint}"\npoll = "50ms"\naccess_key_id = "box"'
    gateway = launched(site(owner.site(keys), GATEWAY_MODELS__M__UPDATES__SECRET_ACCESS_KEY="hush"))
    says(gateway, "HTTP 404")
    for version in (2, 3):
        client.put_object(Bucket="fleet", Key="pumps/m 1+.bundle", Body=owner.bundle(version))
        goes_live(gateway, version)
        unchanged = log.read_text().count('" 304 ')
        wait_until(lambda before=unchanged: log.read_text().count('" 304 ') > before + 2)
    assert sum("GET /fleet/" in line and '" 200 ' in line for line in log.read_text().splitlines()) == 2
    assert state(gateway)["kept"][-1]["from"] == "s3://fleet/pumps/m 1+.bundle"
    assert "hush" not in gateway.log and "X-Amz" not in gateway.log


@pytest.mark.parametrize("is_in_the_file", [True, False])
def test_an_s3_signature_is_the_one_that_amazons_library_makes(monkeypatch, tmp_path, is_in_the_file):
    """The S3 server above checks none. Nothing is sent here."""
    settings = {"ACCESS_KEY_ID": "env", "SECRET_ACCESS_KEY": "env/secret", "SESSION_TOKEN": "a+b="}
    for name, value in (settings | {"ENDPOINT_URL_S3": "http://127.0.0.1:2", "SKIP_SIGNATURE": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    (tmp_path / "secret").write_text("file/secret\n")
    own = {"access_key_id": "file", "secret_access_key_file": tmp_path / "secret"} if is_in_the_file else {}
    keys = FetchKeys(url="s3://fleet/a b/é+.bundle", endpoint="http://127.0.0.1:1/", region="eu-west-1", **own)
    address = urlsplit(object_address(keys, ""))
    assert (address.netloc, address.path) == ("127.0.0.1:1", "/fleet/a%20b/%C3%A9%2B.bundle")
    query = {name: value for name, (value,) in parse_qs(address.query).items()}
    credentials = Credentials("file", "file/secret") if is_in_the_file else Credentials(*settings.values())
    assert query.get("X-Amz-Security-Token") == credentials.token
    signature, signer = query.pop("X-Amz-Signature"), S3SigV4QueryAuth(credentials, "s3", "eu-west-1")
    request = AWSRequest("GET", address._replace(query="").geturl(), params=query)
    request.context["timestamp"] = query["X-Amz-Date"]
    assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


def test_without_credentials_no_s3_client_is_made(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    keys = FetchKeys(url="s3://fleet/a b", endpoint="http://127.0.0.1:1")
    assert object_address(keys, "") == "http://127.0.0.1:1/fleet/a%20b"

"""A lake in an S3 bucket."""

import base64
import hashlib
import re
import time
from email.utils import mktime_tz, parsedate_tz

from gateway.drains.destination import Outage, Setup
from gateway.drains.destinations.access import rereading, wrong
from gateway.drains.destinations.web import Reply, WebClient, retry_after
from gateway.s3 import Method, Signer, endpoint_of, region_of

_ADDRESS = re.compile(r"s3://([A-Za-z0-9][\w.-]*)(?:/(.*))?", re.ASCII | re.IGNORECASE)
# Never written. The answer for it shows that the bucket is there, and that we may know what it lacks.
_PROBE = "_marks/_probe"
_MOST_SECONDS_ASKEW = 600
_HINTS = {
    "NoSuchBucket": "make the bucket, or check `url`",
    "InvalidAccessKeyId": "check `access_key_id`",
    "SignatureDoesNotMatch": "check `secret_access_key`",
    "ExpiredToken": "AWS_SESSION_TOKEN has run out",
    "AuthorizationQueryParametersError": "check `region`",
    "AuthorizationHeaderMalformed": "check `region`",
    "PermanentRedirect": "check `region` and `endpoint`",
    "BadDigest": "the file was damaged on its way",
}
_TO_READ = "it needs s3:GetObject, and s3:ListBucket to be told that a key is missing"


class Bucket:
    """Of a server's words its messages quote only the error's code, since the rest may repeat the signature."""

    def __init__(self, setup: Setup) -> None:
        self._keys, self._section = setup.config, f"drains.{setup.name}"
        found = _ADDRESS.fullmatch(setup.config.url.get_secret_value())
        self._prefix = found[2].removesuffix("/") + "/" if found and found[2] else ""
        if not found or {"", ".", ".."} & {*self._prefix.split("/")[:-1]}:
            raise wrong(setup, "url", "it does not name a bucket", "Write s3://BUCKET/PREFIX.")
        if fault := self._keys.s3_fault():
            raise wrong(setup, fault[0], *fault[1].split("\n"))
        self._bucket, self._is_connected = found[1], False
        self._signer = Signer(self._keys, self._bucket, self._section)
        self._web = WebClient(setup, endpoint_of(self._keys))

    def connect(self) -> None:
        if not self._is_connected:
            with rereading():
                self._signer = Signer(self._keys, self._bucket, self._section)
            self.read(_PROBE)
            self._is_connected = True

    def read(self, name: str) -> bytes | None:
        reply = self._request("GET", name)
        if reply.status == 404 and _code(reply) == "NoSuchKey":
            return None
        self._require_object("GET", reply)
        return reply.body

    def has(self, name: str) -> bool:
        reply = self._request("HEAD", name)
        if reply.status != 404:
            self._require_object("HEAD", reply)
        return reply.status != 404

    def put(self, name: str, content: bytes | memoryview) -> None:
        # With the digest, a body that is cut short or changed never becomes an object.
        digest = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
        headers = {"Content-MD5": digest, "Content-Type": "application/octet-stream"}
        self._require_object("PUT", self._request("PUT", name, content, headers))

    def close(self) -> None:
        self._is_connected = False
        self._web.close()

    def _request(
        self, method: Method, name: str, body: bytes | memoryview = b"", headers: dict[str, str] | None = None
    ) -> Reply:
        with rereading():
            address = self._signer.address(method, self._prefix + name)
        return self._web.request(method, address, body, headers or {})

    def _require_object(self, method: Method, reply: Reply) -> None:
        """A captive portal also answers 200, but S3 always adds an ETag."""
        if reply.status != 200 or not reply.headers.get("etag"):
            answer = " ".join(filter(None, [f"HTTP {reply.status}", _code(reply)]))
            cause = ": ".join(filter(None, [f"S3 answers {method} with {answer}", self._hint(method, reply)]))
            raise Outage(cause, retry_after(reply))

    def _hint(self, method: Method, reply: Reply) -> str:
        code, region = _code(reply), reply.headers.get("x-amz-bucket-region") or _element(reply, "Region")
        if re.fullmatch(r"[a-z0-9-]{1,40}", region) and region != region_of(self._keys):
            return f'set region = "{region}"'
        if code in _HINTS:
            return _HINTS[code]
        if reply.status == 403:
            if not self._signer.has_credentials:
                return "set `access_key_id` and `secret_access_key`"
            theirs = parsedate_tz(reply.headers.get("date", ""))
            if theirs and abs(ahead := time.time() - mktime_tz(theirs)) > _MOST_SECONDS_ASKEW:
                way = "ahead of" if ahead > 0 else "behind"
                return f"this machine's clock is {abs(ahead) / 60:,.0f} minutes {way} the server's"
            return "it needs s3:PutObject" if method == "PUT" else _TO_READ
        return "that is not how S3 answers; check `endpoint`" if reply.status < 429 and not code else ""


def _code(reply: Reply) -> str:
    return _element(reply, "Code")


def _element(reply: Reply, name: str) -> str:
    found = re.search(f"<{name}>([A-Za-z0-9.-]{{1,60}})</{name}>".encode(), reply.body)
    return found[1].decode() if found else ""

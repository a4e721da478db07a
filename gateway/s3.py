"""S3 objects' addresses over HTTP.

obstore only signs, with credentials that it is handed, and without any it is not even loaded. So nothing here opens a
socket, and no instance metadata service is ever asked.
"""

import os
from datetime import timedelta
from typing import TYPE_CHECKING, Literal
from urllib.parse import quote

from gateway.config.packaged import to_read
from gateway.config.s3 import S3Keys
from gateway.errors import ConfigError

if TYPE_CHECKING:
    from obstore.store import S3Credential, S3Store

Method = Literal["GET", "HEAD", "PUT"]

# Long, for a box whose clock is behind.
_SIGNATURE_LASTS = timedelta(hours=12)


def region_of(keys: S3Keys) -> str:
    return keys.region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def endpoint_of(keys: S3Keys) -> str:
    return (keys.endpoint or f"https://s3.{region_of(keys)}.amazonaws.com").rstrip("/")


class Signer:
    """It reads the credentials once, when it is made."""

    def __init__(self, keys: S3Keys, bucket: str, section: str) -> None:
        self._keys, self._bucket, self._section = keys, bucket, section
        self._credential = _credential(keys, section)
        self._store: S3Store | None = None

    @property
    def has_credentials(self) -> bool:
        return self._credential is not None

    def address(self, method: Method, key: str) -> str:
        """It may hold a signature. Without credentials, it is that of a public object."""
        endpoint, credential = endpoint_of(self._keys), self._credential
        if credential is None:
            return f"{endpoint}/{self._bucket}/{quote(key)}"
        import obstore
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        try:
            # Whatever is not set here, obstore would take from the environment.
            self._store = self._store or S3Store(
                self._bucket,
                region=region_of(self._keys),
                endpoint=endpoint,
                aws_endpoint_url_s3=endpoint,
                virtual_hosted_style_request=False,
                s3_express=False,
                skip_signature=False,
                credential_provider=lambda: credential,
            )
            return obstore.sign(self._store, method, key, _SIGNATURE_LASTS)
        except (BaseError, ValueError):  # its message may quote the credentials
            cause, fix = "a request for it cannot be signed", "Check the AWS_… variables."
            raise ConfigError(cause, fix, f"{self._section}.url") from None


def _credential(keys: S3Keys, section: str) -> "S3Credential | None":
    key_id, secret, token = keys.access_key_id, "", None
    if key_id is None:
        key_id, secret = os.environ.get("AWS_ACCESS_KEY_ID", ""), os.environ.get("AWS_SECRET_ACCESS_KEY", "")
        token = os.environ.get("AWS_SESSION_TOKEN") or None
        if not key_id and not secret:
            return None
    elif file := keys.secret_access_key_file:
        try:
            secret = file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            cause, fix = f"cannot read {file}: {error.strerror}", to_read(error)
            raise ConfigError(cause, fix, f"{section}.secret_access_key_file") from None
    elif keys.secret_access_key:
        secret = keys.secret_access_key.get_secret_value()
    key_id, secret = key_id.strip(), secret.strip()
    if not key_id or not secret or not f"{key_id}{secret}{token}".isprintable():
        raise ConfigError("S3 credentials are a key id and a secret, each one line of text", key=section)
    return {"access_key_id": key_id, "secret_access_key": secret, "token": token, "expires_at": None}

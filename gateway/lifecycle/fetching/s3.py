"""An S3 object's address over HTTP.

obstore only signs, with credentials that it is handed, and without any it is not even loaded. So nothing here opens a
socket, and no instance metadata service is ever asked.
"""

import os
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import quote

from gateway.config.fetching import FetchKeys
from gateway.errors import ConfigError

if TYPE_CHECKING:
    from obstore.store import S3Credential

# Long, for a box whose clock is behind.
_SIGNATURE_LASTS = timedelta(hours=12)


def object_address(keys: FetchKeys, section: str) -> str:
    """It may hold a signature. Without credentials, it is that of a public object."""
    bucket, key = keys.bucket_and_key
    region = keys.region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = (keys.endpoint or f"https://s3.{region}.amazonaws.com").rstrip("/")
    if (credential := _credential(keys, section)) is None:
        return f"{endpoint}/{bucket}/{quote(key)}"
    import obstore
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    try:
        # Whatever is not set here, obstore would take from the environment.
        store = S3Store(
            bucket,
            region=region,
            endpoint=endpoint,
            aws_endpoint_url_s3=endpoint,
            virtual_hosted_style_request=False,
            s3_express=False,
            skip_signature=False,
            credential_provider=lambda: credential,
        )
        return obstore.sign(store, "GET", key, _SIGNATURE_LASTS)
    except (BaseError, ValueError):  # its message may quote the credentials
        raise ConfigError("a request for it cannot be signed", "Check the AWS_… variables.", f"{section}.url") from None


def _credential(keys: FetchKeys, section: str) -> "S3Credential | None":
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
            cause, fix = f"cannot read {file}: {error.strerror}", "Paths are relative to this file."
            raise ConfigError(cause, fix, f"{section}.secret_access_key_file") from None
    elif keys.secret_access_key:
        secret = keys.secret_access_key.get_secret_value()
    key_id, secret = key_id.strip(), secret.strip()
    if not key_id or not secret or not f"{key_id}{secret}{token}".isprintable():
        raise ConfigError("S3 credentials are a key id and a secret, each one line of text", key=section)
    return {"access_key_id": key_id, "secret_access_key": secret, "token": token, "expires_at": None}

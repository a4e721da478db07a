"""Settings for reaching S3, or a server that speaks its protocol."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, SecretStr

from gateway.config.types import Section


class S3Keys(Section):
    endpoint: str | None = None
    region: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    access_key_id: Annotated[str, Field(min_length=1)] | None = None
    secret_access_key: SecretStr | None = None
    secret_access_key_file: Path | None = None

    def s3_fault(self) -> tuple[str, str] | None:
        """The key that cannot work as it stands, and why."""
        if (self.access_key_id is None) == bool(self.secret_access_key or self.secret_access_key_file):
            return "access_key_id", "`access_key_id` and `secret_access_key`, or its file, go together"
        if self.endpoint is not None and not _is_server(self.endpoint):
            return "endpoint", "`endpoint` is not a server's address\nWrite https://HOST:PORT."
        return None


def _is_server(address: str) -> bool:
    try:
        parts = urlsplit(address)
        is_plain = "@" not in parts.netloc and not parts.query and not parts.fragment and parts.port != 0
    except ValueError:
        return False
    return is_plain and parts.scheme in ("http", "https") and bool(parts.hostname) and address.isprintable()

"""As much of a request as the audit trail keeps."""

from collections.abc import Mapping
from typing import Any

import msgspec

_SECRET_FIELDS = ("invitation", "code")
_LONGEST_TEXT = 1_000


def cut(text: str, length: int = _LONGEST_TEXT) -> str:
    """Paths and queries may hold bytes that are not UTF-8."""
    return text[:length].encode(errors="backslashreplace").decode() + "…" * (len(text) > length)


def gist(given: Mapping[str, Any], shape: type[msgspec.Struct] | None) -> dict[str, Any]:
    """Only the fields that the route takes, since a misspelled one may hold a secret."""
    names = [name for name in (shape.__struct_encode_fields__ if shape else ()) if name not in _SECRET_FIELDS]
    return {name: _brief(given[name]) for name in names if given.get(name) not in (None, [])}


def gist_of_json(body: bytes, shape: type[msgspec.Struct] | None) -> dict[str, Any]:
    try:
        return gist(msgspec.json.decode(body, type=dict[str, Any]), shape)
    except (ValueError, RecursionError):
        return {}


def _brief(value: Any) -> Any:
    if isinstance(value, str):
        return cut(value)
    text = msgspec.json.encode(value).decode()
    return value if len(text) <= _LONGEST_TEXT else cut(text)

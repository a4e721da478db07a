"""The kinds of value that settings share."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from gateway.times import parse_duration, parse_time
from gateway.topics import TopicPattern

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b", re.ASCII)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_default=True, coerce_numbers_to_str=True)


def _duration(value: Any) -> int:
    if value != 0 and not isinstance(value, str):
        raise ValueError('a duration needs a unit and quotes, as in "30s" or "7d"')
    return parse_duration(str(value))


def _moment(value: Any) -> int:
    try:
        return parse_time(str(value))
    except (ValueError, OverflowError):
        raise ValueError(f'"{value}" is not a time such as "2020-01-01"') from None


def _size(value: Any) -> Any:
    if not isinstance(value, str) or value.isdigit():
        return value
    found = _SIZE.fullmatch(value.strip().lower())
    if not found:
        raise ValueError(f'"{value}" is not a size such as "512kB" or "64MiB"')
    count, prefix, binary = found.groups()
    return round(float(count) * (1024 if binary else 1000) ** ("_kmgt".index(prefix or "_")))


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name.lower().startswith("sqlite_"):
        raise ValueError("a name starts with a letter, and holds only letters, digits and _")
    return name


def checked_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone such as "Europe/Berlin" or "UTC"') from None
    return name


def _pattern(text: str) -> str:
    TopicPattern(text)
    return text


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def resolve_paths(section: Any, folder: Path) -> None:
    """Make every path in the settings relative to the folder of the file that names it."""
    if isinstance(section, BaseModel):
        for name, value in section:
            if isinstance(value, Path):
                setattr(section, name, folder / value.expanduser())
            else:
                resolve_paths(value, folder)
    elif isinstance(section, dict | list):
        for value in section.values() if isinstance(section, dict) else section:
            resolve_paths(value, folder)


def paths_in(section: Any) -> Iterator[Path]:
    """The files that the settings name."""
    if isinstance(section, Path):
        yield section
    elif isinstance(section, BaseModel):
        yield from paths_in([value for name, value in section if name != "data_dir"])
    elif isinstance(section, dict | list):
        for value in section.values() if isinstance(section, dict) else section:
            yield from paths_in(value)


Microseconds = Annotated[int, BeforeValidator(_duration)]
Moment = Annotated[int, BeforeValidator(_moment)]
Bytes = Annotated[int, BeforeValidator(_size), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Port = Annotated[int, Field(ge=0, le=65_535)]
Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[list[str], BeforeValidator(as_list)]
Zone = Annotated[str, AfterValidator(checked_zone)]
Pattern = Annotated[str, AfterValidator(_pattern)]


def default(text: str) -> Any:
    """A default spelled as users spell it, such as "7d"; validation makes it the field's type."""
    return text

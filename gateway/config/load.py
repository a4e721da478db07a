"""Reading gateway.toml and the GATEWAY_… variables, and explaining what is wrong with them."""

import json
import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from gateway.config import packaged
from gateway.config.settings import AnySource, Settings
from gateway.config.types import resolve_paths
from gateway.errors import ConfigError, located, suggest

DEFAULT_FILES = (Path("gateway.toml"), packaged.CONFIG_FILE)
PREFIX = "GATEWAY_"

Location = tuple[str | int, ...]

# An error's location has a source's kind after its name.
_SOURCE_KINDS = {get_args(each.model_fields["kind"].annotation)[0]: each for each in get_args(AnySource)}


def load_settings(file: Path | None = None, copy: Path | None = None) -> Settings:
    """A `copy` is read in the place of the file, which need not be there yet."""
    file = file or default_file()
    packaged.take_secrets(file)
    with located(file=str(file)):
        written = _read(copy or file)
        overrides = dict(_overrides(written))
        try:
            settings = _combine(written, overrides)
        except ValidationError as error:
            raise _explain(error.errors(include_input=True), overrides) from None
    if "data_dir" not in settings.model_fields_set:
        settings.data_dir = packaged.default_data_dir(file) or settings.data_dir
    resolve_paths(settings, file.absolute().parent)
    for source in settings.sources.values():
        if port := getattr(source, "port", None):
            source.port = str(file.absolute().parent / port)  # type: ignore[union-attr]
    settings._file = file
    return settings


def default_file() -> Path:
    return next(filter(_may_exist, DEFAULT_FILES), DEFAULT_FILES[0])


def _may_exist(file: Path) -> bool:
    try:
        return file.exists()
    except PermissionError:
        return file.is_absolute()  # a working folder that is closed to us, as after `sudo -u`, is no site of ours


def _combine(written: dict[str, Any], overrides: dict[Location, str]) -> Settings:
    environment: dict[str, Any] = {}
    for location, variable in overrides.items():
        node = environment
        for key in location[:-1]:
            node = node.setdefault(str(key), {})
        node[str(location[-1])] = _variable_value(variable, location)

    class Layered(Settings, BaseSettings):
        model_config = SettingsConfigDict(case_sensitive=True)

        # The stock environment source lowers the case of users' names and passes over misspelled sections.
        @classmethod
        def settings_customise_sources(
            cls, settings_cls: type[BaseSettings], *_: Any, **__: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return InitSettingsSource(settings_cls, environment), InitSettingsSource(settings_cls, written)

    return Layered()


def _read(file: Path) -> dict[str, Any]:
    try:
        raw = file.read_bytes()
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return tomllib.loads(raw.decode(encoding))
    except FileNotFoundError:
        raise ConfigError("no such file", "Name one with -c, or start a site with `gateway init DIR`.") from None
    except OSError as error:
        fix = "Run this with sudo." if isinstance(error, PermissionError) and file == packaged.CONFIG_FILE else ""
        raise ConfigError(f"cannot be read: {error.strerror}", packaged.to_read(error, fix)) from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8 text", "Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        fix = 'Text goes in straight "quotes", and text of several lines in """three""".'
        if str(error).startswith(("Cannot declare", "Cannot overwrite")):
            fix = "The file has that section or key already. Change it there, and do not add it again."
        raise ConfigError(f"not valid TOML: {error}", fix) from None


def _overrides(written: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    """The key that each variable sets. Names take the case that they have in the file."""
    found: dict[Location, str] = {}
    for variable in sorted(os.environ):
        parts = variable.removeprefix(PREFIX).lower().split("__")
        # Other software sets the likes of GATEWAY_INTERFACE and GATEWAY_PORT.
        if not variable.startswith(PREFIX) or (len(parts) == 1 and parts[0] not in Settings.model_fields):
            continue
        node: Any = written
        location: list[str] = []
        for part in parts:
            if outer := found.get(tuple(location)):
                raise ConfigError(f"{outer} and {variable} both set it", "Unset one.", ".".join(location))
            node = node if isinstance(node, dict) else {}
            location.append(next((key for key in node if key.lower() == part), part))
            node = node.get(location[-1])
        found[tuple(location)] = variable
        yield tuple(location), variable


def _variable_value(variable: str, location: Location) -> Any:
    text = os.environ[variable]
    structured = any(get_origin(kind) in (list, dict) or _is_section(kind) for kind in _types_at(location))
    if not structured or not text.lstrip().startswith(("[", "{")):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text  # a topic pattern may begin with a brace too


def _is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def _alternatives(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [option for member in get_args(kind) for option in _alternatives(member)]
    return [kind]


def _types_at(location: Sequence[str | int]) -> list[Any]:
    kinds: list[Any] = [Settings]
    for depth, key in enumerate(location):
        if depth == 2 and location[0] == "sources" and key in _SOURCE_KINDS:
            kinds = [_SOURCE_KINDS[str(key)]]
            continue
        inner = [get_args(kind)[-1] for kind in kinds if get_origin(kind) in (list, dict)]
        inner += [_fields_of(kind)[str(key)].annotation for kind in kinds if key in _fields_of(kind)]
        kinds = [option for kind in inner for option in _alternatives(kind)]
    return kinds


def _keys_of(kinds: list[Any]) -> list[str]:
    return [key for kind in kinds for key in _fields_of(kind)]


def _fields_of(kind: Any) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in kind.model_fields.items()} if _is_section(kind) else {}


def _explain(errors: list[ErrorDetails], overrides: dict[Location, str]) -> ConfigError:
    """One error, without its value, which may be a secret. A misspelled key explains a missing one."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    location = error["loc"]
    cause, _, fix = error["msg"].removeprefix("Value error, ").partition("\n")
    cause = cause.replace("Input should", "should").replace("a valid dictionary", "a table")
    if error["type"] == "extra_forbidden":
        cause, fix = "unknown key", suggest(str(location[-1]), _keys_of(_types_at(location[:-1])))
        if location[-1] == "password":
            fix = "Passwords are stored hashed: put what `gateway password` prints in `password_hash`."
    elif error["type"] == "missing":
        cause, fix = "is missing", f"Add `{location[-1]} = …`."
    elif error["type"] in ("union_tag_not_found", "union_tag_invalid"):
        location = (*location, "kind")
        cause = "is missing" if error["type"] == "union_tag_not_found" else "is no kind of source"
        fix = suggest(str(error.get("ctx", {}).get("tag", "")), _SOURCE_KINDS)
    elif error["type"] in ("model_type", "model_attributes_type"):
        cause, fix = "should be a table", f"Its keys are: {', '.join(_keys_of(_types_at(location)))}."
    else:
        # What follows a real key names the branch of a union, or the key of a table.
        while len(location) > 1 and ("[" in str(location[-1]) or not _types_at(location)):
            location = location[:-1]
    if location[0] == "sources" and location[2:] and location[2] in _SOURCE_KINDS:
        location = location[:2] + location[3:]
    key = ".".join(str(part) for part in location if not isinstance(part, int))
    for where, variable in overrides.items():
        if where[: len(location)] == location or location[: len(where)] == where:
            return ConfigError(cause, fix, f"{key} (with {variable} set)")
    return ConfigError(cause, fix, key)

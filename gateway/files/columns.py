"""Which of a file's columns fills which field."""

from collections.abc import Sequence

from gateway.decode.fields import Field
from gateway.decode.formats.delimited import plain_name
from gateway.decode.stream import Stream
from gateway.errors import GatewayError


class SettingNeeded(GatewayError):
    """A file cannot be read until its stream says more about it."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause}\n  {fix}")
        self.cause = cause


def declared_column(stream: Stream, field: Field) -> int | str | None:
    declared = stream.config.fields.get(field.name)
    return declared.column if declared else None


def find_places(stream: Stream, fields: Sequence[Field], header: Sequence[str]) -> dict[str, int]:
    return {field.name: found[0] for field in fields if (found := _matches(stream, field, header))}


def check_header(stream: Stream, fields: Sequence[Field], header: Sequence[str], where: str) -> None:
    for field in fields:
        found = _matches(stream, field, header)
        if len(found) > 1:
            cause = f"columns {found[0] + 1} and {found[1] + 1} could both be `{field.name}`"
        elif not found and (field.required or declared_column(stream, field) or field.name == stream.config.time):
            cause = f"there is no column for `{field.name}` among: {', '.join(header)[:300]}"
        else:
            continue
        raise SettingNeeded(f"{where}: {cause}", "Set that field's `column`.")


def _matches(stream: Stream, field: Field, header: Sequence[str]) -> list[int]:
    column = declared_column(stream, field)
    if isinstance(column, int):
        return [column - 1] if column <= len(header) else []
    for name in [column] if column else [field.name, ".".join(map(str, field.path))]:
        exact = [place for place, cell in enumerate(header) if cell.strip() == name]
        if found := exact or [place for place, cell in enumerate(header) if plain_name(cell) == plain_name(name)]:
            return found
    return []

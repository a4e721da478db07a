"""JSON Schemas for what a stream takes, and for the rows that answer it."""

from gateway.api.answers import Object
from gateway.api.requests import MOST_EVENTS_PER_REQUEST
from gateway.api.route import JSON
from gateway.core.site import Site
from gateway.decode.fields import Field
from gateway.decode.paths import JsonPath
from gateway.decode.stream import Stream
from gateway.values import Kind

_TYPES: dict[Kind, list[str]] = {
    "int": ["integer"],
    "float": ["number"],
    "text": ["string"],
    "bool": ["boolean"],
    "time": ["string", "number"],
    "floats": ["array"],
    "any": ["string", "number"],
}
_MEDIA_TYPES = {"json": JSON, "senml": JSON, "csv": "text/csv", "binary": "application/octet-stream"}
_MEDIA_TYPES["sparkplug"] = _MEDIA_TYPES["binary"]


def event_content(stream: Stream) -> Object:
    """The usual spelling of each field. The gateway reads others too, such as a number in quotes."""
    config = stream.config
    if config.format != "json" or config.explode or config.zip or config.pivot:
        fields = ", ".join(f"{field.name} ({field.kind})" for field in stream.fields)
        about = f"A message in the stream's format, {config.format}, that gives the fields {fields}."
        return {_MEDIA_TYPES.get(config.format, "text/plain"): {"schema": {"description": about}}}
    event: Object = {}
    for field in stream.fields:
        _place(event, field.path, field, config.fields.get(field.name) is not None and _is_needed(field, stream))
    events = {"type": "array", "items": event, "maxItems": MOST_EVENTS_PER_REQUEST}
    return {JSON: {"schema": {"anyOf": [event, events]}}}


def answer_schema(site: Site, stream: str) -> Object:
    reached, rows = {stream}, {}
    while found := [
        name for name, each in site.pipelines.items() if name not in reached and reached & set(each.query.sources)
    ]:
        reached.update(found)
        for name in found:
            columns = site.pipelines[name].columns
            row = {column: _value(kind, may_be_null=True) for column, kind in columns.items()}
            rows[name] = {"type": "array", "items": {"type": "object", "properties": row}}
    return {"type": "object", "properties": rows}


def _is_needed(field: Field, stream: Stream) -> bool:
    return (field.required or field.name in stream.config.id) and stream.config.fields[field.name].default is None


def _place(schema: Object, path: JsonPath, field: Field, is_needed: bool) -> None:
    for step in path:
        if isinstance(step, str):
            schema["type"] = "object"
            if is_needed and step not in schema.setdefault("required", []):
                schema["required"].append(step)
            schema = schema.setdefault("properties", {}).setdefault(step, {})
        else:
            schema["type"] = "array"
            if step < 0:
                return  # JSON Schema cannot count from the end
            items = schema.setdefault("prefixItems", [])
            items += [{} for _ in range(step + 1 - len(items))]
            schema = items[step]
    kind = "text" if field.packed else "float" if field.scaling and field.kind == "int" else field.kind
    schema.update(_value(kind, may_be_null=not is_needed), title=field.name)


def _value(kind: Kind, may_be_null: bool) -> Object:
    schema: Object = {"type": _TYPES[kind] + ["null"] * may_be_null}
    if kind == "time":
        schema["description"] = "RFC 3339, or a number since 1970."
    if kind == "floats":
        schema["items"] = {"type": ["number", "null"]}
    return schema

"""A stream's settings, checked and turned into fields and a way to split its messages."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC
from zoneinfo import ZoneInfo

from gateway.config import streams
from gateway.config.polling import ModbusFieldKeys, ModbusSource, ModbusStreamKeys
from gateway.config.serial import SerialSource
from gateway.config.settings import AnySource
from gateway.decode.binary import LAYOUT_KEYS, Layout, layout_of
from gateway.decode.fields import Field, Scaling
from gateway.decode.formats import arrays
from gateway.decode.formats.delimited import Delimited
from gateway.decode.formats.influx import Influx
from gateway.decode.formats.packed import Packed
from gateway.decode.formats.senml import Senml
from gateway.decode.formats.value import Value
from gateway.decode.parts import Filter, Splitter
from gateway.decode.paths import JsonPath, parse_path
from gateway.decode.registers import RegisterMap
from gateway.decode.sparkplug_topics import DEFAULT_TOPIC
from gateway.errors import ConfigError, EventError, located, suggest
from gateway.topics import TopicPattern

_FORMATS_BY_KEY = {
    "explode": ("json",),
    "zip": ("json",),
    "pivot": ("senml", "sparkplug"),
    "regex": ("regex",),
    "encoding": ("binary",),
    "rebirth": ("sparkplug",),
}
# Their values have no names but those of the fields.
_WITHOUT_PATHS = ("csv", "value", "binary")
_WITH_TIMESTAMPS = ("influx", "senml", "sparkplug")


class Declaration:
    def __init__(self, name: str, config: streams.Stream, source: AnySource | None) -> None:
        self._key, self._config, self._source = f"streams.{name}", config, source
        topic = config.topic or (DEFAULT_TOPIC if config.format == "sparkplug" else None)
        self.pattern = TopicPattern(topic) if topic else None
        self.captures = self.pattern.names if self.pattern else []
        self.declared = {capture: streams.StreamField(type="text") for capture in self.captures} | config.fields
        if config.format == "value":
            self.declared.setdefault("value", streams.StreamField(type="float"))
        self._in_payload = {name: field for name, field in self.declared.items() if name not in self.captures}
        self.is_from_bridge = isinstance(source, SerialSource) and source.framing == "bridge"
        self.has_timestamps = self.is_from_bridge or config.format in _WITH_TIMESTAMPS
        self._check_names()
        self._check_keys()
        if isinstance(source, ModbusSource):
            RegisterMap(name, config, source)
        self._layouts = self._lay_out()
        self.fields = [self._field(field_name, field) for field_name, field in self.declared.items()]
        self.filter = self._filter()

    def splitter(self) -> Splitter | None:
        """None for JSON that is one event a message, and for Sparkplug, which needs more than the message."""
        config, fields = self._config, self._in_payload
        numbers = {name for name, field in fields.items() if field.type in ("int", "float")}
        if config.format == "csv":
            return Delimited(config, {name: field.column for name, field in fields.items()}, numbers).split
        if config.format == "value":
            for name in (name for name, field in fields.items() if name != "value" and field.default is None):
                raise self._refusal(f"fields.{name}", "nothing fills it", "The message fills the field `value`.")
            return Value(self.declared["value"].type, config.decimal).split
        if config.format == "regex":
            return self._regex({fields[name].path or name for name in numbers})
        if config.format == "influx":
            return Influx(self.declared[config.time].unit if config.time else None).split
        if config.format == "senml":
            return Senml(bool(config.pivot)).split
        if config.format == "binary":
            return Packed(self._layouts, config.encoding or "raw").split
        if config.explode is not None:
            lifted = [name for name, field in self.declared.items() if field.path is None]
            lifted += [name for name in (*config.match, *config.has) if name not in self.declared]
            return arrays.Lists({config.explode: self._path(config.explode, "explode")}, lifted).split
        if config.zip:
            return arrays.Lists({text: self._path(text, "zip") for text in config.zip}).split
        return arrays.whole if self.filter and config.format == "json" else None

    def _regex(self, numbers: set[str]) -> Splitter:
        from gateway.decode.formats.pattern import Pattern

        with located(f"{self._key}.regex"):
            pattern = Pattern(self._config.regex or "", numbers, self._config.decimal)
        wanted = [field.path or name for name, field in self._in_payload.items() if field.default is None]
        for group in (each for each in [*wanted, *self._config.match, *self._config.has] if each not in pattern.groups):
            raise self._refusal("regex", f"it has no group `{group}`", f"Write that part as (?P<{group}>…).")
        return pattern.split

    def _field(self, name: str, config: streams.StreamField) -> Field:
        path = (name,) if config.path is None else self._path(config.path, f"fields.{name}.path")
        zone = ZoneInfo(config.zone) if config.zone else UTC
        field = Field(name, config.type, path, config.required or name in self._config.id, config.unit, zone)
        field = replace(field, date_order=self._config.date_order)
        try:
            default = field.convert(config.default)
        except EventError as error:
            raise self._refusal(f"fields.{name}.default", str(error).partition(": ")[2], "") from None
        is_scaled = config.scale is not None or config.add is not None
        packed = (config.encoding, self._layouts[name]) if config.encoding else None
        return replace(
            field, default=default, scaling=Scaling(config.scale, config.add) if is_scaled else None, packed=packed
        )

    def _lay_out(self) -> dict[str, Layout]:
        """A field with no `offset` follows the one before it in the same bytes."""
        layouts: dict[str, Layout] = {}
        ends: dict[str | None, int | None] = {}
        for name, field in self._in_payload.items() if not isinstance(self._source, ModbusSource) else ():
            with located(f"{self._key}.fields.{name}"):
                if self._config.format == "binary" and field.encoding:
                    raise ConfigError("`encoding` belongs to the stream, as the whole message is bytes")
                if self._config.format != "binary" and not field.encoding:
                    if key := next((key for key in LAYOUT_KEYS if getattr(field, key) is not None), None):
                        fix = 'Add encoding = "hex" or "base64", or give the stream format = "binary".'
                        raise ConfigError(f"`{key}` is for a value that comes as bytes", fix)
                    continue
                holder = (field.path or name) if field.encoding else None
                if (end := ends.get(holder, 0)) is None and field.offset is None:
                    raise ConfigError(
                        "the field before it runs to the end", "Give that a `count`, or this an `offset`."
                    )
                layouts[name] = layout = layout_of(field, end or 0, self._config.byte_order)
                ends[holder] = None if layout.size is None else layout.offset + layout.size
        return layouts

    def _filter(self) -> Filter | None:
        config = self._config
        has_only_fields = config.format in _WITHOUT_PATHS or isinstance(self._source, ModbusSource)
        for key, names in (("match", config.match), ("has", config.has)):
            for name in names if has_only_fields else ():
                if name not in self._in_payload:
                    raise self._refusal(key, f"`{name}` is not a field", suggest(name, self._in_payload))
        match = {self._filtered(text, "match"): values for text, values in config.match.items()}
        return Filter(match, [self._filtered(text, "has") for text in config.has]) if match or config.has else None

    def _filtered(self, text: str, key: str) -> JsonPath:
        """A field's name stands for its path."""
        if text in self.captures:
            raise self._refusal(key, f"`{text}` comes from the topic", "Narrow `topic`, or use `ignore`.")
        field = self._in_payload.get(text)
        return self._path(field.path if field and field.path else text, key)

    def _path(self, text: str, key: str) -> JsonPath:
        """Only JSON is nested. Elsewhere a name may hold anything."""
        try:
            return parse_path(text) if self._config.format == "json" else (text,)
        except ValueError as error:
            raise self._refusal(key, str(error), "") from None

    def _check_keys(self) -> None:
        config, source = self._config, self._source
        for key, formats in _FORMATS_BY_KEY.items():
            if key in config.model_fields_set and config.format not in formats:
                raise self._refusal(key, f"is not for {config.format}", f'Set format = "{formats[0]}".')
        if config.format == "regex" and not config.regex:
            raise self._refusal("regex", "is missing", "Write a group for each field: regex = '(?P<weight>[\\d.]+)kg'.")
        if config.explode is not None and config.zip:
            raise self._refusal("zip", "cannot stand beside `explode`", "Use one of them.")
        if config.format == "csv" and config.delimiter in ('"', "\n", "\r"):
            raise self._refusal("delimiter", "cannot be a quote or a line break", "")
        for name in (name for name, field in self._in_payload.items() if field.path is not None):
            if config.format in _WITHOUT_PATHS or isinstance(source, ModbusSource):
                raise self._refusal(f"fields.{name}.path", "these values have no paths", "Leave it out.")
        if config.format != "json" and (self.is_from_bridge or isinstance(source, ModbusSource)):
            raise self._refusal("format", f"source `{config.source}` has its own format", "Leave it out.")
        if source and source.kind != "mqtt" and not self.is_from_bridge and (self.pattern or config.ignore):
            key = "format" if config.format == "sparkplug" else "topic" if self.pattern else "ignore"
            raise self._refusal(key, f"needs topics, and source `{config.source}` has none", "Leave it out.")
        if not isinstance(source, ModbusSource):
            sections: Mapping[str, set[str]] = {"": config.model_fields_set & ModbusStreamKeys.model_fields.keys()} | {
                f"fields.{name}.": field.model_fields_set & ModbusFieldKeys.model_fields.keys()
                for name, field in config.fields.items()
            }
            for key in (prefix + key for prefix, keys in sections.items() for key in sorted(keys)):
                raise self._refusal(key, "is for Modbus", 'Name a kind = "modbus" source in the stream\'s `source`.')

    def _check_names(self) -> None:
        config, captures, declared = self._config, self.captures, self.declared
        if not declared:
            raise self._refusal("fields", "the stream has no fields", f"Add [{self._key}.fields].")
        if len(set(captures)) < len(captures) or any(name.startswith("_") for name in captures):
            raise self._refusal("topic", "a capture is repeated or begins with _", "Give each its own name.")
        if self.pattern and self.pattern.shares_a_level:
            raise self._refusal("topic", "one level holds two captures", "Capture the level, and split it in SQL.")
        if len({name.lower() for name in declared}) < len(declared):
            fix = "Rename one; use `path`."
            raise self._refusal("fields", "two fields differ only in case, which SQL ignores", fix)
        for name in captures:
            if declared[name].path or declared[name].encoding or (name == "value" and config.format == "value"):
                fix = "Rename one of the two."
                raise self._refusal(f"fields.{name}", "comes from the topic, so it has no path", fix)
        for key, named in [("time", config.time), *(("id", name) for name in config.id)]:
            if named is not None and named not in declared:
                raise self._refusal(key, f"`{named}` is not a field", suggest(named, declared))
            if key == "id" and declared[named or ""].type == "floats":
                raise self._refusal(key, f"`{named}` is a waveform", "Use a counter or a time.")
        if config.time and declared[config.time].type != "time":
            raise self._refusal("time", f"`{config.time}` is not a time", f'Declare {config.time} = "time".')

    def _refusal(self, key: str, cause: str, fix: str) -> ConfigError:
        return ConfigError(cause, fix, f"{self._key}.{key}")

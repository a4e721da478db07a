"""`gateway model pack`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from gateway.bundles.format import Bundle, Refusal, TestRow, is_bundle, read_bundle, too_large
from gateway.bundles.make import TEST_ROWS, make_bundle, model_of, reproduce
from gateway.bundles.writing import next_version, signing_key, write_bundle
from gateway.cli.faults import warn
from gateway.cli.output import print_json
from gateway.config import streams
from gateway.config.load import DEFAULT_FILES, load_settings
from gateway.config.settings import Limits, Settings
from gateway.decode.stream import Stream
from gateway.errors import ConfigError, EventError, GatewayError
from gateway.files.recordings import Recording, bodies, reading
from gateway.scoring.model import Model
from gateway.scoring.runtime import read_model
from gateway.values import Columns

MOST_ROWS = 1_000_000


@dataclass
class Packing:
    name: str
    onnx: Path | None
    inputs: str | None
    outputs: str | None
    accepts_nan: bool
    rows: Path | None
    version: int | None
    key: Path | None
    output: Path | None


def run_pack(wanted: Packing, config: Path | None, as_json: bool) -> None:
    """It needs no site, if it is told all that a site would tell it."""
    settings = load_settings(config) if config or any(each.exists() for each in DEFAULT_FILES) else None
    name, output = wanted.name, wanted.output or Path(f"{wanted.name}.bundle")
    configured = settings.models.get(name) if settings else None
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ConfigError(f"`{name}` cannot be a model's name", "Write `gateway model pack NAME FILE`.")
    if not (file := wanted.onnx or (configured and configured.path)):
        raise ConfigError(f"there is no [models.{name}] to take a file from", "Name the ONNX file.")
    key, version = signing_key(wanted.key, settings), wanted.version or next_version(name, settings, output, file)
    content, limit = read_model(file), (settings.limits if settings else Limits()).model_size
    try:
        if is_bundle(content):
            bundle = _anew(read_bundle(content, limit), wanted, version)
        else:
            bundle = _of_onnx(content, wanted, settings, version)
        reproduce(bundle.manifest, model_of(bundle))
    except (Refusal, EventError) as error:
        fix = "" if wanted.rows or is_bundle(content) else "\n  These rows were made up. Give real ones with --rows."
        if wanted.rows and "expects" in str(error):
            fix = f"\n  Check the order of the inputs, and that {wanted.rows} has the model's answers, not true labels."
        raise GatewayError(f"{file}: {error}{fix}") from None
    if len(bundle.onnx) > limit:
        warn(f"a gateway will refuse it, as {too_large(limit)}")
    bundle = write_bundle(bundle, output, key)
    manifest, signer = bundle.manifest, bundle.signature and bundle.signature.key
    if as_json:
        print_json({"name": name, "version": manifest.label, "output": str(output), "key": signer})
        return
    print(f"wrote {output}: `{name}` version {manifest.label}, with {len(manifest.tests)} test rows")
    print(
        f"signed by {signer}" if signer else "It is not signed, so it can be a model's `path` but no update. See --key."
    )
    if not manifest.statistics:
        print("It has no statistics, so drift is not measured. See --rows.")


def _anew(bundle: Bundle, wanted: Packing, version: int) -> Bundle:
    if wanted.inputs or wanted.outputs or wanted.rows or wanted.accepts_nan:
        raise ConfigError("a bundle has its own inputs, outputs and rows", "Give the ONNX file instead.")
    return Bundle.of(replace(bundle.manifest, name=wanted.name, version=version, revision=0), bundle.onnx)


def _of_onnx(onnx: bytes, wanted: Packing, settings: Settings | None, version: int) -> Bundle:
    configured = settings.models.get(wanted.name) if settings else None
    inputs = _listed(wanted.inputs) or (configured and configured.inputs)
    outputs = _outputs(_listed(wanted.outputs)) or (configured and configured.outputs)
    if not inputs or not outputs:
        raise ConfigError("its inputs and outputs need names", "Give --inputs and --outputs.")
    try:
        model = Model(onnx, inputs, outputs, wanted.accepts_nan or bool(configured and configured.accepts_nan))
    except ConfigError as error:
        raise GatewayError(re.sub(r'outputs = \{ (\w+) = "(.*)" \}', r"--outputs '\1=\2'", str(error))) from None
    kinds: Columns = {name: "text" if name in model.text_inputs else "float" for name in inputs}
    rows = _read(wanted.rows, kinds, model.outputs) if wanted.rows else _made_up(kinds)
    bundle = make_bundle(wanted.name, version, onnx, model, rows, has_statistics=wanted.rows is not None)
    if not bundle.manifest.tests:
        raise Refusal("it answers none of the rows")
    if not (answered := [name for name in model.outputs if name in rows]):
        return bundle
    # Answers from the library that trained it catch a faulty export, which its own answers cannot.
    needed = [rows[name] for name in (answered if model.accepts_nan else [*inputs, *answered])]
    if not (whole := [at for at, row in enumerate(zip(*needed, strict=True)) if None not in row]):
        raise Refusal(f"no row of {wanted.rows} has both its inputs and its answers")
    places = dict.fromkeys(whole[round(each)] for each in np.linspace(0, len(whole) - 1, TEST_ROWS))
    tests = [TestRow(*({name: rows[name][at] for name in names} for names in (inputs, answered))) for at in places]
    return Bundle.of(replace(bundle.manifest, tests=tests), onnx)


def _listed(text: str | None) -> list[str]:
    return [each.strip() for each in (text or "").split(",") if each.strip()]


def _outputs(items: list[str]) -> list[str] | dict[str, str]:
    if not any("=" in item for item in items):
        return items
    if not all("=" in item for item in items):
        raise ConfigError("--outputs has names with and without =", "Pick each output, or none.")
    return {name.strip(): output.strip() for name, _, output in (item.partition("=") for item in items)}


def _made_up(kinds: Columns) -> dict[str, list[Any]]:
    chance = np.random.default_rng(0)
    return {
        name: ["probe"] * TEST_ROWS if kind == "text" else chance.integers(1, 10, TEST_ROWS).astype(float).tolist()
        for name, kind in kinds.items()
    }


def _read(path: Path, inputs: Columns, outputs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The inputs, and those outputs that the file has."""
    fields = {name: streams.StreamField.model_construct(type=kind) for name, kind in {**inputs, **outputs}.items()}
    stream = Stream("rows", streams.Stream.model_construct(fields=fields))
    columns: dict[str, list[Any]] = {name: [] for name in fields}
    with reading(path):
        for count, (line, body) in enumerate(bodies(Recording(stream, path, {}), lambda _: None)):
            if count == MOST_ROWS:
                warn(f"only the first {MOST_ROWS:,} rows of {path} are used")
                break
            try:
                if type(body) is not dict:
                    raise EventError(body[1] if type(body) is tuple else "it is not an object")
                values = {field.name: field.convert(body.get(field.name)) for field in stream.fields}
                # A row of units has no values.
                for name in values if any(value is not None for value in values.values()) else ():
                    columns[name].append(values[name])
            except EventError as error:
                raise GatewayError(f"{path}, line {line}: {error}") from None
    present = {name: values for name, values in columns.items() if values.count(None) < len(values)}
    for missing in (name for name in inputs if name not in present):
        raise GatewayError(f"{path} has no values for the input `{missing}`")
    return present

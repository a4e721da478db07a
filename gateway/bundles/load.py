"""Which version of a configured model is in effect: its file, unless an update has come since that last changed."""

import hashlib
from contextlib import suppress
from dataclasses import replace

from gateway.bundles.format import Bundle, Manifest, Refusal, is_bundle, read_bundle
from gateway.bundles.make import model_of, reproduce
from gateway.bundles.shelf import Shelf, State
from gateway.config.settings import Settings
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.scoring.model import Model
from gateway.scoring.runtime import read_model
from gateway.scoring.slot import Slot, Version

_BARE = "sha-"


def load_slot(name: str, settings: Settings) -> Slot:
    """It only reads. `Slot.fresh_file` is for the daemon to put on the shelf."""
    config, shelf = settings.models[name], Shelf(settings.data_dir, name)
    state = shelf.state()
    may_be_missing = config.train is not None or state.live is not None
    content = None if may_be_missing and not config.path.exists() else read_model(config.path)
    digest = content and _file_digest(content, name, settings)
    if state.live and digest in (None, state.file_digest):
        return _slot(name, settings, stored_version(shelf, state, state.live))
    if state.live and digest and _is_only_renamed(digest, state) and not state.live.startswith(_BARE):
        # `inputs` may have been changed for the next version's sake, which is no reason to go back to the file.
        with suppress(ConfigError):
            return _slot(name, settings, stored_version(shelf, state, state.live))
    if content is None:
        assert config.train
        return Slot(name, None, config.train.output_kinds(config.output_names))
    if is_bundle(content):
        bundle, model = _from_bundle(content, name, settings)
        label = state.label_for(bundle.manifest.label, bundle.digest)
    else:
        bundle, model = _from_onnx(content, name, settings)
        label = _BARE + bundle.digest[:8]
    slot = _slot(name, settings, Version(label, model, bundle.manifest))
    slot.fresh_file = (digest or "", bundle)
    return slot


def stored_version(shelf: Shelf, state: State, label: str) -> Version:
    bundle = shelf.bundle(state.kept[label])
    return Version(label, model_of(bundle), bundle.manifest)


def superseded_file(name: str, settings: Settings, version: int) -> str | None:
    """The configured file's digest, unless it is a bundle that is newer than this version."""
    with suppress(GatewayError):
        content = read_model(settings.models[name].path)
        if not is_bundle(content) or read_bundle(content, settings.limits.model_size).manifest.version <= version:
            return _file_digest(content, name, settings)
    return None


def _slot(name: str, settings: Settings, version: Version) -> Slot:
    """With a bundle, `outputs` may choose among those that it names."""
    given = version.model.outputs
    for missing in (each for each in settings.models[name].output_names if each not in given):
        raise ConfigError(f"version {version.label} gives no `{missing}`", suggest(missing, given))
    return Slot(name, version, {each: given[each] for each in settings.models[name].output_names or given})


def _file_digest(content: bytes, name: str, settings: Settings) -> str:
    """For a bare file, a second part covers what the configuration says of it."""
    config, digest = settings.models[name], hashlib.sha256(content).hexdigest()
    meaning = repr([config.inputs, config.outputs, config.accepts_nan])
    return digest if is_bundle(content) else f"{digest} {hashlib.sha256(meaning.encode()).hexdigest()}"


def _is_only_renamed(digest: str, state: State) -> bool:
    return digest.partition(" ")[0] == (state.file_digest or "").partition(" ")[0]


def _from_bundle(content: bytes, name: str, settings: Settings) -> tuple[Bundle, Model]:
    """Whoever can write the configuration is trusted, so no signature is needed."""
    try:
        bundle = replace(read_bundle(content, settings.limits.model_size), signature=None)
        if bundle.manifest.name != name:
            raise Refusal(f"it is meant for the model `{bundle.manifest.name}`")
        reproduce(bundle.manifest, model := model_of(bundle))
    except Refusal as error:
        raise ConfigError(f"{settings.models[name].path}: {error}") from None
    return bundle, model


def _from_onnx(content: bytes, name: str, settings: Settings) -> tuple[Bundle, Model]:
    config = settings.models[name]
    if not config.inputs or not config.outputs:
        fix = "Add them, or make a bundle with `gateway model pack`."
        raise ConfigError("a bare ONNX file needs `inputs` and `outputs`", fix)
    model = Model(content, config.inputs, config.outputs, config.accepts_nan)
    manifest = Manifest(
        name=name,
        version=0,
        sha256=hashlib.sha256(content).hexdigest(),
        inputs=model.inputs,
        outputs=model.references,
        accepts_nan=config.accepts_nan,
    )
    try:
        return Bundle.of(manifest, content), model
    except Refusal:
        raise ConfigError("`inputs` holds something that cannot be a column's name") from None

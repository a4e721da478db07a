"""What `train` and `pack` share: choosing a version, a key and a file."""

from contextlib import suppress
from pathlib import Path

from gateway.bundles import keys
from gateway.bundles.format import Bundle, is_bundle, read_bundle
from gateway.bundles.shelf import Shelf
from gateway.config.settings import Settings
from gateway.errors import GatewayError
from gateway.store.files import write_durably


def next_version(name: str, settings: Settings | None, *files: Path) -> int:
    """One more than any that can be seen from here. A clock could be wrong."""
    versions = [0]
    configured = settings.models.get(name) if settings else None
    for file in [*files, *([configured.path] if configured else [])]:
        with suppress(OSError, GatewayError):
            versions.append(read_bundle(file.read_bytes(), 2**40).manifest.version)
    if settings:
        with suppress(GatewayError):
            versions.append(Shelf(settings.data_dir, name).state().highest)
    return max(versions) + 1


def signing_key(given: Path | None, settings: Settings | None) -> Path | None:
    """By default the gateway's own, which it makes at its first start. Raises if a given one is unusable."""
    if given:
        keys.public_key(given)
        return given
    with suppress(GatewayError):
        if settings and keys.public_key(own := keys.own_key_file(settings.data_dir)):
            return own
    return None


def check_replaceable(output: Path) -> None:
    with suppress(OSError), output.open("rb") as file:
        if not is_bundle(file.read(4)):
            raise GatewayError(f"{output} exists, and is not a bundle\n  Name another file with --output.")


def write_bundle(bundle: Bundle, output: Path, key: Path | None) -> Bundle:
    check_replaceable(output)
    bundle = keys.signed(bundle, key) if key else bundle
    try:
        write_durably(output, bundle.to_bytes())
    except OSError as error:
        raise GatewayError(f"cannot write {output}: {error.strerror}") from None
    return bundle

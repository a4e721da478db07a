"""The versions of one model that a gateway keeps, and which is in use, in `data_dir/models/NAME`.

A bundle is on disk before the state names it, and the state is replaced in one step. So a power cut leaves the old
state or the new one.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec

from gateway.bundles.format import Bundle, Refusal, read_bundle
from gateway.errors import GatewayError
from gateway.store.files import make_folder, write_durably
from gateway.times import format_time

FORMAT = 1
HISTORY_KEPT = 100
_ANY_SIZE = 2**40

Stage = Literal["shadow", "canary", "live"]


class Kept(msgspec.Struct, frozen=True):
    digest: str
    origin: str
    added: int


class Happening(msgspec.Struct, frozen=True):
    time: int
    version: str | None
    what: str
    why: str = ""


class State(msgspec.Struct, frozen=True, kw_only=True):
    """Versions go by their labels."""

    format: int = FORMAT
    live: str | None = None
    # Those that were live before, oldest first.
    earlier: tuple[str, ...] = ()
    # Whether the last of those still scores beside the live one, ready to take over.
    is_on_probation: bool = False
    candidate: str | None = None
    # Of the rows that the candidate decides. It is 0 in shadow.
    share: float = 0
    # The running time in trial after which the candidate goes live by itself.
    promote_after: int | None = None
    # Counts trials, so that the figures of one are never taken for another's.
    trial: int = 0
    highest: int = 0
    revisions: int = 0
    # Of the configured file, when it was last taken up.
    file_digest: str | None = None
    # Why the gateway took the last version back by itself.
    trouble: str | None = None
    kept: dict[str, Kept] = {}
    history: tuple[Happening, ...] = ()

    def label_for(self, label: str, digest: str) -> str:
        """Two files may claim one version, and decisions must tell them apart."""
        is_taken = label in self.kept or any(each.version == label for each in self.history)
        return f"{label}+{digest[:8]}" if is_taken and self.kept.get(label, Kept("", "", 0)).digest != digest else label


class Shelf:
    def __init__(self, data_dir: Path, name: str) -> None:
        self.folder = data_dir / "models" / name
        self._state_file = self.folder / "state.json"

    def state(self) -> State:
        try:
            state = msgspec.json.decode(self._state_file.read_bytes(), type=State)
        except (FileNotFoundError, NotADirectoryError):
            return State()
        except OSError as error:
            raise GatewayError(f"cannot read {self._state_file}: {error.strerror}\n  Run this as its owner.") from None
        except ValueError as error:
            raise self._damaged(self._state_file, str(error)) from None
        if state.format > FORMAT:
            raise GatewayError(f"{self._state_file} is from a newer release\n  Install that release.")
        return state

    def file_of(self, digest: str) -> Path:
        return self.folder / f"{digest[:32]}.bundle"

    def bundle(self, kept: Kept) -> Bundle:
        file = self.file_of(kept.digest)
        try:
            bundle = read_bundle(file.read_bytes(), _ANY_SIZE)
        except (OSError, Refusal) as error:
            raise self._damaged(file, getattr(error, "strerror", None) or str(error)) from None
        if bundle.digest != kept.digest:
            raise self._damaged(file, "it has been changed")
        return bundle

    def put(self, digest: str, content: bytes) -> None:
        make_folder(self.folder)
        write_durably(self.file_of(digest), content)

    def save(self, state: State) -> None:
        """Bundles that it no longer names are deleted."""
        make_folder(self.folder)
        write_durably(self._state_file, msgspec.json.encode(state))
        wanted = {self.file_of(kept.digest) for kept in state.kept.values()}
        for file in set(self.folder.glob("*.bundle")) - wanted:
            file.unlink(missing_ok=True)

    def _damaged(self, file: Path, cause: str) -> GatewayError:
        fix = f"Restore it, or move {self.folder} away to start again from the model's `path`."
        return GatewayError(f"{file} cannot be used: {cause}\n  {fix}")


def described(name: str, state: State) -> dict[str, Any]:
    """All that can be told without a running gateway."""
    stage = ("canary" if state.share else "shadow") if state.candidate else "probation" * state.is_on_probation
    return {
        "name": name,
        "live": state.live,
        "candidate": state.candidate,
        "trial": stage or None,
        "share": state.share or None,
        "previous": state.earlier[-1] if state.earlier else None,
        "trouble": state.trouble,
        "kept": [
            {"version": label, "from": each.origin, "added": format_time(each.added)}
            for label, each in state.kept.items()
        ],
        "history": [msgspec.structs.asdict(each) | {"time": format_time(each.time)} for each in state.history],
    }

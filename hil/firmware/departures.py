"""When each reading first left the board, from the bytes on the link."""

import json
from typing import Any

from gateway.bridge import messages
from gateway.bridge.description import parse_description
from gateway.bridge.frames import FrameReader
from hil.failure import Failure, require


class Departures:
    def __init__(self) -> None:
        self._reader = FrameReader()
        self._frame_began_at: float | None = None
        self._description: dict[int, bytes] = {}
        # By boot and sequence number, so that a repeat changes nothing.
        self._entries: dict[tuple[int, int], tuple[float, int, bytes]] = {}

    def see(self, data: bytes, at: float) -> None:
        began_at = self._frame_began_at or at
        for frame in self._reader.feed(data):
            self._keep(bytes(frame), began_at)
            began_at = at
        self._frame_began_at = None if data.endswith(b"\0") else at if 0 in data else began_at

    def of(self, kind: str, field: str, value: Any) -> float:
        """Of the latest reading with that value."""
        require(self._description, "no device on the link has described itself; `round_trip` needs the bridge")
        kinds = parse_description(b"".join(piece for _, piece in sorted(self._description.items()))).kinds
        for at, index, values in reversed(list(self._entries.values())):
            is_that_kind = index < len(kinds) and kinds[index].name == kind
            if is_that_kind and json.loads(kinds[index].json(values, 0, 0)).get(field) == value:
                return at
        raise Failure(f"no reading of the kind `{kind}` left the board with `{field}` = {value}")

    def _keep(self, frame: bytes, at: float) -> None:
        if frame[0] == messages.DESCRIPTION:
            _, offset = messages.DESCRIPTION_LAYOUT.unpack_from(frame)
            self._description[offset] = frame[messages.DESCRIPTION_LAYOUT.size :]
        elif frame[0] == messages.ENTRY:
            boot, seq, _, kind, _ = messages.ENTRY_LAYOUT.unpack_from(frame)
            self._entries.setdefault((boot, seq), (at, kind, frame[messages.ENTRY_LAYOUT.size :]))

"""Noticing that a version in trial kills the daemon, so that it cannot do so at every start."""

import mmap
import struct
from pathlib import Path

DEATHS_ALLOWED = 2
# Whether the version is running, how often in a row the daemon died in it, and the trial's number.
_NOTE = struct.Struct("<BBQ")


def open_note(file: Path, trial: int) -> tuple[mmap.mmap | bytearray, int]:
    """Bytes whose first is to be set while the version runs, and the deaths so far.

    They are a mapped file: setting one takes no system call, and it outlives the process.
    """
    try:
        with file.open("a+b") as stream:
            stream.write(bytes(max(0, _NOTE.size - stream.tell())))
            stream.flush()
            note = mmap.mmap(stream.fileno(), _NOTE.size)
    except OSError:
        return bytearray(1), 0
    was_running, deaths, its_trial = _NOTE.unpack(note)
    deaths = min(deaths + 1, DEATHS_ALLOWED) if was_running and its_trial == trial else 0
    note[:] = _NOTE.pack(0, deaths, trial)
    return note, deaths

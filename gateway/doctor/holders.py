"""Which program listens on a port, as far as /proc tells."""

import ipaddress
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC = Path("/proc")
_LISTENING = "0A"


class Holder(NamedTuple):
    uid: int
    program: str | None = None
    # Only root can see into another user's processes. Then `program` is the only one that its user runs.
    pid: int | None = None
    parent: int | None = None
    unit: str | None = None


def holder_of(address: str, port: int) -> Holder | None:
    for uid, inode in _listeners(address, port):
        processes = sorted((each for each in _PROC.iterdir() if each.name.isdigit()), key=lambda each: int(each.name))
        for process in processes:
            with suppress(OSError):
                if _has_socket(process, inode):
                    fields = _status(process)
                    return Holder(uid, fields["Name"], int(process.name), int(fields["PPid"]), _unit(process))
        programs = {}
        for process in processes:
            with suppress(OSError):
                if int((fields := _status(process))["Uid"].split()[1]) == uid != os.geteuid():
                    programs[fields["Name"]] = _unit(process)
        if len(programs) == 1:
            program, unit = programs.popitem()
            return Holder(uid, program, unit=unit)
        return Holder(uid)
    return None


def _listeners(address: str, port: int) -> Iterator[tuple[int, str]]:
    """The user and the inode of those that are in the way of this address."""
    wanted = ipaddress.ip_address(address)
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for fields in map(str.split, (_PROC / "net" / table).read_text().splitlines()[1:]):
                host, _, number = fields[1].partition(":")
                if fields[3] == _LISTENING and int(number, 16) == port:
                    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                    bound = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
                    bound = getattr(bound, "ipv4_mapped", None) or bound
                    if bound == wanted or bound.is_unspecified or wanted.is_unspecified:
                        yield int(fields[7]), fields[9]


def _has_socket(process: Path, inode: str) -> bool:
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            if str(descriptor.readlink()) == f"socket:[{inode}]":
                return True
    return False


def _status(process: Path) -> dict[str, str]:
    return dict(re.findall(r"^(\w+):\t(.*)", (process / "status").read_text(errors="replace"), re.MULTILINE))


def _unit(process: Path) -> str | None:
    with suppress(OSError):
        groups = (process / "cgroup").read_text(errors="replace")
        if found := re.search(r":/system\.slice/(?:\S+/)?([\w@.-]+)\.service$", groups, re.MULTILINE):
            return found[1]
    return None

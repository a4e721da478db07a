"""Finding and running the system's programs."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hil.failure import Failure, require

_DEBIAN_PACKAGES = {
    "arm-none-eabi-gcc": "gcc-arm-none-eabi and libnewlib-arm-none-eabi",
    "avr-gcc": "gcc-avr and avr-libc",
    "avr-nm": "binutils-avr",
    "avr-size": "binutils-avr",
    "cc": "gcc and libc6-dev",
    "ip": "iproute2",
    "mkfs.ext4": "e2fsprogs",
    "nft": "nftables",
    "nsenter": "util-linux",
    "qemu-aarch64": "qemu-user",
    "setpriv": "util-linux",
    "systemd-nspawn": "systemd-container",
    "tc": "iproute2",
    "umount": "mount",
    "unshare": "util-linux",
}


def find(program: str) -> str:
    """Servers live in sbin, which is off a plain user's PATH."""
    found = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if not found:
        raise Failure(f"there is no `{program}`; on Debian, install {_DEBIAN_PACKAGES.get(program, program)}")
    return found


def tethered(command: Sequence[str | Path]) -> list[str]:
    """It ends when we do, however we end. A gateway left behind would open the next owner's pseudo-terminal."""
    return [find("setpriv"), "--pdeathsig=KILL", *map(str, command)]


def run(program: str, *arguments: str | Path, folder: Path | None = None) -> str:
    """Gives what it printed."""
    done = subprocess.run([find(program), *arguments], capture_output=True, text=True, cwd=folder, check=False)
    require(done.returncode == 0, f"{program} failed: {done.stderr.strip()}")
    return done.stdout

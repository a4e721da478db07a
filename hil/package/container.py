"""A tree booted with systemd as its first process, and with no network but its own loopback."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from hil.failure import Failure, require
from hil.harness import wait_until
from hil.programs import find, tethered

UNIT = "edge-gateway.service"
# Inside it, for files that both sides handle. Its /tmp and /run are mounts that we do not see.
SCRATCH = "/var/tmp"
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "DEBIAN_FRONTEND": "noninteractive"}
_SECONDS_TO_RUN = 300
# In a mount namespace of its own, so that this machine's /run stays as it is.
_BOOT = 'echo $$ > "$0/cgroup.procs" && mount -t tmpfs tmpfs /run && exec "$@"'


class Container:
    def __init__(self, root: Path, bound: Mapping[str, str]) -> None:
        """`bound` gives paths of this machine by where they appear inside."""
        self.root, self._bound, self._log = root, bound, root.with_name("console.log")
        self._cgroup = _own_cgroup() / f"gateway-hil-{os.getpid()}"

    def __enter__(self) -> Self:
        self._cgroup.mkdir()
        flags = ["--boot", "--private-network", "--register=no", "--keep-unit", "--link-journal=no"]
        flags += ["--resolv-conf=off", "--timezone=off", "--console=read-only"]
        flags += [f"--bind={outside}:{inside}" for inside, outside in self._bound.items()]
        nspawn = [find("systemd-nspawn"), "--directory", str(self.root), *flags]
        with self._log.open("ab") as log:
            self._nspawn = subprocess.Popen(
                tethered(
                    [find("unshare"), "--mount", "--propagation=private", "sh", "-c", _BOOT, self._cgroup, *nspawn]
                ),
                env=_ENVIRONMENT | {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.pid = wait_until(self._first_process, "the container to start")
            wait_until(self._has_booted, "the container to boot", seconds=90, pause=0.2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Every process in it ends with its first."""
        with suppress(Failure, OSError):
            if first := self._first_process():
                os.kill(first, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._nspawn.wait(10)
        self._nspawn.kill()
        self._nspawn.wait()
        for folder, _folders, _files in os.walk(self._cgroup, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    @property
    def on_its_network(self) -> list[str]:
        """Put it before a program of this machine."""
        return [find("nsenter"), f"--target={self.pid}", "--net"]

    def attempt(self, script: str) -> tuple[int, str]:
        """As root. Gives the exit status, and all that was printed."""
        command = [find("nsenter"), f"--target={self.pid}", "--all", "bash", "-ec", script]
        done = subprocess.run(
            command,
            env=_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_SECONDS_TO_RUN,
            check=False,
        )
        return done.returncode, done.stdout.decode(errors="replace").strip()

    def run(self, script: str) -> str:
        status, said = self.attempt(script)
        require(status == 0, f"`{script}` ended with status {status}: {said}")
        return said

    def records(self, script: str) -> list[Any]:
        return [json.loads(line) for line in self.run(script).splitlines()]

    def unit(self, name: str) -> str:
        return self.run(f"systemctl show --value --property={name} {UNIT}")

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def _first_process(self) -> int:
        if self._nspawn.poll() is not None:
            raise Failure(f"the container ended: {self._log.read_text(errors='replace')[-1_000:]}")
        pid = self._nspawn.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(OSError):
                if Path(f"/proc/{child}/comm").read_text() == "systemd\n":
                    return int(child)
        return 0

    def _has_booted(self) -> bool:
        return self.attempt("systemctl is-system-running")[1] in ("running", "degraded")


def _own_cgroup() -> Path:
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    require(top, "systemd needs cgroup2, which is not mounted")
    own = next(line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::"))
    return Path(f"{top}{own}")

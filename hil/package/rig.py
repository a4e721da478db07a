"""The Debian package's whole life under a real systemd, in a container with no network."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from hil.failure import Failure, require
from hil.firmware import build
from hil.firmware.emulators import CortexM3
from hil.firmware.suite import SHIPPED, load_suite
from hil.package import life, service
from hil.package.arm import check_arm
from hil.package.container import UNIT, Container
from hil.package.site import PORT, Site
from hil.package.trees import dependencies, install_tree

_BUILDER = Path(__file__).parents[2] / "packaging" / "deb.py"
# Beside what the package depends on: the init system, a broker that is in its way, a client, and what peers need.
_OTHER_PACKAGES = ["systemd", "systemd-sysv", "mosquitto", "mosquitto-clients", "nats-server"]


def run(folder: Path, seed: int, distribution: str = "debian12") -> None:
    built = folder / "built"
    first, second = (_build(built, distribution, "amd64", revision) for revision in (1, 2))
    install_tree(folder / "root", distribution, [*dependencies(first), *_OTHER_PACKAGES])
    suite = load_suite(SHIPPED, seed)
    with (
        CortexM3(build.for_cortex_m3(build.CORTEX_EXAMPLE, folder), suite.rig.cortex_m3.pin, folder) as board,
        Container(folder / "root", {"/built": str(built), PORT: board.port}) as box,
    ):
        site = Site(box, folder)
        steps: dict[str, Callable[[], str]] = {
            "install": lambda: life.install(box, first.name),
            "documents": lambda: life.read_documents(box),
            "sandbox": lambda: service.inspect_sandbox(box),
            "reload": lambda: service.reload(site),
            "bad configuration": lambda: service.refuse_bad_configuration(site),
            "secrets": lambda: service.read_secrets(site),
            "model update": lambda: service.update_model(site, folder),
            "peers": lambda: service.replicate(site, folder),
            "serial": lambda: service.stop_a_motor(site, board, suite.signals),
            "watchdog": lambda: service.restart_when_stuck(site),
            "journal": lambda: service.read_journal(site),
            "upgrade": lambda: life.upgrade(site, second.name),
            "calling home": lambda: service.count_calls_out(box),
            "remove": lambda: life.remove(site),
            "purge": lambda: life.purge(box),
        }
        for name, step in steps.items():
            try:
                _report(name, step)
            except (Failure, TimeoutError):
                print(box.attempt(f"journalctl --unit={UNIT} --lines=30 --no-pager")[1])
                raise
    _report("arm64", lambda: check_arm(_build(built, distribution, "arm64", 1), distribution, folder))


def _report(name: str, step: Callable[[], str]) -> None:
    began, outcome = time.monotonic(), step()
    print(f"  {name}: {outcome} ({time.monotonic() - began:.0f} s)", flush=True)


def _build(output: Path, distribution: str, architecture: str, revision: int) -> Path:
    flags = [f"--for={distribution}", f"--arch={architecture}", f"--revision={revision}", f"--output={output}"]
    done = subprocess.run([sys.executable, _BUILDER, "--quick", *flags], capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"the package was not built: {done.stderr.strip()}")
    return Path(done.stdout.strip())

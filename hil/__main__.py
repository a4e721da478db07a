"""Runs the rigs, each in a temporary folder. Those that mount filesystems do so in a private mount namespace."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gateway.errors import ConfigError
from hil import full_disk, ledger, models, power
from hil.drains import budget
from hil.drains import rig as drains
from hil.failure import Failure
from hil.firmware import rig as firmware
from hil.firmware.flags import add_flags, read_flags
from hil.hostile import rig as hostile
from hil.mesh import rig as mesh
from hil.mesh.faults import FAULTS
from hil.noise import rig as noise
from hil.package import rig as package
from hil.package.trees import SUITES
from hil.programs import find
from hil.side_by_side import side_by_side

# The longest first, so that those which run side by side end together.
RIGS: dict[str, Callable[..., None]] = {
    "mesh": mesh.run,
    "package": package.run,
    "power": power.run,
    "firmware": firmware.run,
    "models": models.run,
    "drains": drains.run,
    "ledger": ledger.run,
    "budget": budget.run,
    "hostile": hostile.run,
    "full-disk": full_disk.run,
    "noise": noise.run,
}
_NEED_ROOT = {"power", "full-disk", "models", "mesh", "drains", "package"}
_LEFT_NAMESPACE = "HIL_LEFT_MOUNT_NAMESPACE"
_LOG_LINES_SHOWN = 15


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hil", description=__doc__)
    parser.add_argument("rigs", nargs="*", metavar="RIG", help=f"{', '.join(RIGS)} (default: all)")
    parser.add_argument("--seed", type=int, default=1, help="for the events and the times of the faults (default: 1)")
    parser.add_argument("--qemu", action="store_true", help="for `noise`: emulate the board, which takes minutes")
    parser.add_argument("--for", dest="system", choices=SUITES, default="debian12", help="for `package`: the system")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="run this many rigs at once (default: 1)")
    add_flags(parser)
    _add_mesh_flags(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.rigs if name not in RIGS]:
        parser.error(f"there is no rig `{unknown[0]}`; choose from {', '.join(RIGS)}")
    rigs = RIGS | {
        "firmware": partial(firmware.run, options=read_flags(parser, options)),
        "noise": partial(noise.run, in_qemu=options.qemu),
        "package": partial(package.run, distribution=options.system),
        "mesh": partial(
            mesh.run,
            faults=list(FAULTS) if options.long else options.fault,
            sizes=options.gateways or mesh.SIZES,
            round_trip_ms=options.round_trip_ms,
        ),
    }
    if mounting := sorted(_NEED_ROOT.intersection(options.rigs or RIGS)):
        if os.geteuid() != 0:
            parser.error(f"`{mounting[0]}` mounts filesystems, so it needs root: sudo {sys.executable} -m hil")
        _enter_private_namespace()
    plays = [partial(_passes, name, rigs[name], options.seed) for name in options.rigs or RIGS]
    passed = side_by_side(plays, options.jobs) if options.jobs > 1 else [play() for play in plays]
    return 0 if all(passed) else 1


def _add_mesh_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the mesh rig").add_argument
    add("--long", action="store_true", help="do every fault at every size")
    add("--fault", action="append", choices=FAULTS, metavar="NAME", help=f"do only these: {', '.join(FAULTS)}")
    add("--gateways", action="append", type=int, choices=mesh.SIZES, help="only at these sizes")
    add("--round-trip-ms", type=int, default=0, metavar="MS", help="the delay between any two gateways (default: 0)")


def _enter_private_namespace() -> None:
    """So that our mounts are seen by nobody else, and go when we do, however we end."""
    namespace = str(Path("/proc/self/ns/mnt").readlink())
    if os.environ.get(_LEFT_NAMESPACE, namespace) == namespace:
        command = [find("unshare"), "--mount", "--propagation=private", sys.executable, "-u", "-m", "hil"]
        os.execve(command[0], command + sys.argv[1:], os.environ | {_LEFT_NAMESPACE: namespace})


def _passes(name: str, run: Callable[[Path, int], None], seed: int) -> bool:
    print(f"{name}, seed {seed}")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gateway-hil-") as folder:
        try:
            run(Path(folder), seed)
        except (Failure, OSError, RuntimeError) as failure:
            print(f"  FAILED: {failure}")
            for log in Path(folder).rglob("gateway.log"):
                lines = log.read_text().splitlines()[-_LOG_LINES_SHOWN:]
                print(f"  {log.relative_to(folder)} ends:", *lines, sep="\n    ")
            return False
    print(f"  passed in {time.monotonic() - began:.0f} s")
    return True


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
    except ConfigError as mistake:
        print(mistake, file=sys.stderr)
        sys.exit(2)

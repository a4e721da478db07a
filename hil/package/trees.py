"""Debian systems in folders, from the mirror that this machine uses."""

from collections.abc import Sequence
from pathlib import Path

from hil.failure import Failure
from hil.programs import run

SUITES = {"debian12": "bookworm", "debian13": "trixie"}


def install_tree(root: Path, distribution: str, packages: Sequence[str]) -> None:
    _bootstrap(root, distribution, packages, "--variant=apt", "--dpkgopt=force-unsafe-io")


def unpack_tree(root: Path, distribution: str, architecture: str, packages: Sequence[str]) -> None:
    """For a processor that this machine lacks, so no package's scripts are run."""
    _bootstrap(root, distribution, packages, "--variant=extract", f"--arch={architecture}", "--skip=check/qemu")


def dependencies(package: Path) -> list[str]:
    return sorted({each.split()[0] for each in run("dpkg-deb", "--field", package, "Depends").split(",")})


def _bootstrap(root: Path, distribution: str, packages: Sequence[str], *flags: str) -> None:
    run(
        "mmdebstrap",
        "--quiet",
        *flags,
        f"--include={','.join(packages)}",
        SUITES[distribution],
        root,
        _source(distribution),
    )


def _source(distribution: str) -> str:
    for line in run("apt-get", "indextargets", "--format", "$(LABEL) $(REPO_URI)").splitlines():
        label, _, mirror = line.rpartition(" ")
        if label == "Debian":
            return f"deb {mirror} {SUITES[distribution]} main"
    raise Failure("this rig takes its mirror from apt, which knows none of Debian's: on Debian, run `apt-get update`")

"""The systems that a package can be built for."""

from typing import NamedTuple


class Distribution(NamedTuple):
    python: str
    glibc: str


DISTRIBUTIONS = {
    "debian12": Distribution(python="3.11", glibc="2.36"),
    "debian13": Distribution(python="3.13", glibc="2.40"),
    "ubuntu24.04": Distribution(python="3.12", glibc="2.39"),
}
PROCESSORS = {"amd64": "x86_64", "arm64": "aarch64"}

"""Builds the Debian package, for any of its systems, on any machine that has dpkg-deb: it compiles nothing."""

import argparse
import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from email.utils import formatdate
from pathlib import Path

import libraries
import licences
import manpage
from targets import DISTRIBUTIONS, PROCESSORS
from typer._completion_shared import get_completion_script

from gateway import __version__

NAME = "edge-gateway"
PROJECT = Path(__file__).resolve().parent.parent
DEBIAN = PROJECT / "packaging" / "debian"
_COPIED = {
    "gateway": "usr/bin/gateway",
    "edge-gateway.service": "usr/lib/systemd/system/edge-gateway.service",
    "gateway.toml": "usr/share/edge-gateway/gateway.toml",
    "first_config.py": "usr/share/edge-gateway/first_config.py",
    "lintian-overrides": "usr/share/lintian/overrides/edge-gateway",
    "postinst": "DEBIAN/postinst",
    "prerm": "DEBIAN/prerm",
    "postrm": "DEBIAN/postrm",
}
_PROGRAMS = ("usr/bin/gateway", "DEBIAN/postinst", "DEBIAN/prerm", "DEBIAN/postrm")
_COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/gateway",
    "fish": "usr/share/fish/vendor_completions.d/gateway.fish",
    "zsh": "usr/share/zsh/vendor-completions/_gateway",
}


def main() -> None:
    options = _options()
    os.umask(0o022)
    for architecture in options.arch or PROCESSORS:
        with tempfile.TemporaryDirectory(prefix="edge-gateway-deb-") as folder:
            print(_build(Path(folder) / "root", architecture, options))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make deb ARGS=", description=__doc__)
    add = parser.add_argument
    add("--for", dest="distribution", choices=DISTRIBUTIONS, default="debian12", help="default: debian12")
    add("--arch", action="append", choices=PROCESSORS, help="default: both")
    add("--revision", type=int, default=1, help="raise it to upgrade a box to another build of one release")
    add("--maintainer", default=f"{NAME} maintainers <maintainers@{NAME}.example>", help="as 'NAME <ADDRESS>'")
    add("--quick", action="store_true", help="compress less")
    add("--output", type=Path, default=PROJECT / "dist", metavar="DIR", help="default: dist")
    return parser.parse_args()


def _build(root: Path, architecture: str, options: argparse.Namespace) -> Path:
    distribution = DISTRIBUTIONS[options.distribution]
    version, date = f"{__version__}-{options.revision}+{options.distribution}", _source_date()
    packages = libraries.make_environment(root / "usr/lib" / NAME, distribution, architecture)
    shutil.copytree(PROJECT / "gateway", packages / "gateway", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for source, target in _COPIED.items():
        _write(root / target, (DEBIAN / source).read_text())
    for shell, target in _COMPLETIONS.items():
        script = get_completion_script(prog_name="gateway", complete_var="_GATEWAY_COMPLETE", shell=shell)
        _write(root / target, script + "\n")

    docs = root / "usr/share/doc" / NAME
    _write(root / "usr/share/man/man1/gateway.1.gz", manpage.page(time.strftime("%Y-%m-%d", time.gmtime(date))))
    _write(docs / "copyright", licences.summary(packages))
    _write(docs / "third-party-licences.txt.gz", licences.texts(packages))
    entry = f"  * Release {__version__}.\n\n -- {options.maintainer}  {formatdate(date)}\n"
    _write(docs / "changelog.Debian.gz", f"{NAME} ({version}) stable; urgency=medium\n\n{entry}")
    shutil.copytree(PROJECT / "docs", docs / "manual")

    files = _settle(root)
    size_kib = sum(file.stat().st_size // 1_024 + 1 for file in files)
    _write(root / "DEBIAN/md5sums", "".join(f"{_md5(file)}  {file.relative_to(root)}\n" for file in files))
    python_after = f"3.{int(distribution.python.removeprefix('3.')) + 1}"
    fields = {"version": version, "architecture": architecture, "maintainer": options.maintainer, "size": size_kib}
    fields |= distribution._asdict() | {"python_after": python_after}
    _write(root / "DEBIAN/control", (DEBIAN / "control").read_text().format_map(fields))

    options.output.mkdir(parents=True, exist_ok=True)
    package: Path = options.output / f"{NAME}_{version}_{architecture}.deb"
    compression = ["-Zzstd", "-z1"] if options.quick else ["-Zxz"]
    command: list[str | Path] = ["dpkg-deb", "--root-owner-group", *compression, "--build", root, package]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"SOURCE_DATE_EPOCH": str(date)})
    return package


def _source_date() -> int:
    """The same commit gives the same bytes."""
    if given := os.environ.get("SOURCE_DATE_EPOCH"):
        return int(given)
    command = "git log -1 --format=%ct 2>/dev/null || date +%s"
    return int(subprocess.check_output(command, shell=True, cwd=PROJECT))


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(gzip.compress(text.encode(), mtime=0) if file.suffix == ".gz" else text.encode())


def _settle(root: Path) -> list[Path]:
    """Gives the files to install, with modes that do not depend on how they came here."""
    paths = sorted(path for path in root.rglob("*") if not path.is_symlink())
    for path in paths:
        path.chmod(0o755 if path.is_dir() or str(path.relative_to(root)) in _PROGRAMS else 0o644)
    return [path for path in paths if path.is_file() and path.parent != root / "DEBIAN"]


def _md5(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as failure:
        sys.exit(f"the package was not built: a step failed with status {failure.returncode}")

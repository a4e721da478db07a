"""The site that the Debian package sets up."""

import os
import pwd
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

CONFIG_FILE = Path("/etc/edge-gateway/gateway.toml")
DATA_DIR = Path("/var/lib/edge-gateway")
PYTHON = Path("/usr/lib/edge-gateway/bin/python")
USER = UNIT = "edge-gateway"
# Beside the configuration. The unit names it as its EnvironmentFile.
SECRETS = "secrets"
# By the unit's ProtectHome and PrivateTmp.
HIDDEN_FOLDERS = tuple(map(Path, ("/home", "/root", "/run/user", "/tmp", "/var/tmp")))

# As systemd reads it: quotes count only at the start of a value, and # only at the start of a line.
_QUOTED = r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)\""""
_ASSIGNMENT = re.compile(
    rf"^[ \t]*(?P<name>\w+)[ \t]*=[ \t]*(?:(?:{_QUOTED})[ \t]*)?(?P<bare>(?:\\.|[^\n\\])*?)[ \t]*$",
    re.MULTILINE | re.DOTALL,
)


def is_its_config(file: Path) -> bool:
    return os.path.realpath(file) == os.path.realpath(CONFIG_FILE)


def default_data_dir(file: Path) -> Path | None:
    """For a configuration that names none. The service cannot write beside it."""
    return DATA_DIR if file.resolve().parent == CONFIG_FILE.parent else None


def take_secrets(file: Path) -> None:
    """Give root's commands the variables that systemd gives the service. Those that are set already win."""
    if os.geteuid() != 0 or not is_its_config(file):
        return
    try:
        text = CONFIG_FILE.with_name(SECRETS).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return
    for name, value in _variables_in(text).items():
        if name.startswith(("GATEWAY_", "AWS_")) and "\0" not in value:
            os.environ.setdefault(name, value)


def _variables_in(text: str) -> dict[str, str]:
    def unescaped(part: str, escapable: str) -> str:
        return re.sub(rf"\\(?:\n|({escapable}))", r"\1", part)

    matches = (match.groupdict("") for match in _ASSIGNMENT.finditer(text))
    return {
        found["name"]: found["single"] + unescaped(found["double"], r'["\\`$]') + unescaped(found["bare"], ".")
        for found in matches
    }


def start_command(file: Path) -> str:
    return f"sudo systemctl start {UNIT}" if is_its_config(file) else f"gateway run -c {shlex.quote(str(file))}"


def become_service_user(data_dir: Path) -> None:
    """For good, if root is at work on the service's data: root's files there would keep the service from starting."""
    try:
        user = pwd.getpwnam(USER)
        if os.geteuid() != 0 or (data_dir != DATA_DIR and data_dir.stat().st_uid != user.pw_uid):
            return
    except (KeyError, OSError):
        return
    os.initgroups(USER, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    # libpq looks there for a certificate, and gives up on a folder that is closed to it.
    os.environ["HOME"] = user.pw_dir


def hidden(config: Path, files: Iterable[Path]) -> tuple[str, str] | None:
    """The cause and the fix, if the sandbox hides any of them from the service. Commands run outside it."""
    if not is_its_config(config) or not (unseen := sorted({str(file) for file in files if _is_hidden(file)})):
        return None
    return f"the service's sandbox hides {', '.join(unseen)}", f"Keep such files in {CONFIG_FILE.parent}."


def _is_hidden(file: Path) -> bool:
    real = Path(os.path.realpath(file))
    return not real.is_relative_to(CONFIG_FILE.parent) and any(map(real.is_relative_to, HIDDEN_FOLDERS))


def to_read(error: OSError, otherwise: str = "Paths are relative to this file.") -> str:
    """The fix for a file that cannot be read. Keys are made with mode 600, and keep it when they are copied."""
    try:
        is_service = pwd.getpwnam(USER).pw_uid == os.geteuid()
    except KeyError:
        return otherwise
    if not (is_service and error.filename):
        return otherwise
    if not (isinstance(error, PermissionError) or _is_hidden(Path(error.filename))):
        return otherwise
    if not Path(error.filename).is_relative_to(CONFIG_FILE.parent):
        return f"The service runs as {USER}, in a sandbox. Copy the file into {CONFIG_FILE.parent}, with mode 640."
    file = shlex.quote(str(error.filename))
    return f"Let the service read it: `sudo chgrp {USER} {file} && sudo chmod 640 {file}`."

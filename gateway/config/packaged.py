"""The site that the Debian package sets up."""

import os
import pwd
import shlex
from pathlib import Path

CONFIG_FILE = Path("/etc/edge-gateway/gateway.toml")
DATA_DIR = Path("/var/lib/edge-gateway")
PYTHON = Path("/usr/lib/edge-gateway/bin/python")
USER = UNIT = "edge-gateway"


def is_its_config(file: Path) -> bool:
    return os.path.realpath(file) == os.path.realpath(CONFIG_FILE)


def default_data_dir(file: Path) -> Path | None:
    """For a configuration that names none. The service cannot write beside it."""
    return DATA_DIR if file.resolve().parent == CONFIG_FILE.parent else None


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


def to_read(error: OSError, otherwise: str = "Paths are relative to this file.") -> str:
    """The fix for a file that cannot be read. Keys are made with mode 600, and keep it when they are copied."""
    try:
        is_service = pwd.getpwnam(USER).pw_uid == os.geteuid()
    except KeyError:
        return otherwise
    if not (is_service and isinstance(error, PermissionError) and error.filename):
        return otherwise
    if not Path(error.filename).is_relative_to(CONFIG_FILE.parent):
        return f"The service runs as {USER}, in a sandbox. Copy the file into {CONFIG_FILE.parent}, with mode 640."
    file = shlex.quote(str(error.filename))
    return f"Let the service read it: `sudo chgrp {USER} {file} && sudo chmod 640 {file}`."

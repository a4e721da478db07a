"""The site that the Debian package sets up."""

import os
import pwd
from pathlib import Path

CONFIG_FILE = Path("/etc/edge-gateway/gateway.toml")
DATA_DIR = Path("/var/lib/edge-gateway")
USER = "edge-gateway"


def become_service_user(data_dir: Path) -> None:
    """For good, if root is at work on the package's data: root's files there would keep the service from starting."""
    if os.geteuid() != 0 or data_dir != DATA_DIR:
        return
    try:
        user = pwd.getpwnam(USER)
    except KeyError:
        return
    os.initgroups(USER, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)

"""Restoring as root into another user's folder."""

import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def owner_of(path: Path) -> tuple[int, int]:
    """User and group. What does not exist yet takes after the nearest folder that does."""
    status = next(each for each in (path, *path.absolute().parents) if each.exists()).stat()
    return status.st_uid, status.st_gid


@contextmanager
def acting_as(user: int, group: int) -> Iterator[None]:
    """So files are that user's from the moment they exist, and no link of theirs lends them root's rights.

    It does nothing unless root started us. Import beforehand: the user may be unable to read root's Python.
    """
    if os.getuid() != 0 or (user, group) == (os.geteuid(), os.getegid()):
        yield
        return
    before, groups = (os.geteuid(), os.getegid(), os.getgroups()), [group]
    with suppress(KeyError):
        groups = os.getgrouplist(pwd.getpwuid(user).pw_name, group)
    try:
        _become(user, group, groups)
        yield
    finally:
        _become(*before)


def _become(user: int, group: int, groups: list[int]) -> None:
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(group)
    os.seteuid(user)

"""Each role may do all that those before it may."""

from typing import Literal, get_args

Role = Literal["read", "operate", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)


def covers(held: Role, needed: Role) -> bool:
    return ROLES.index(held) >= ROLES.index(needed)

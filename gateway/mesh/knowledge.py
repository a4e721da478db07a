"""What each peer is known to have."""

from typing import NamedTuple


class Gap(NamedTuple):
    origin: int
    # The members that have more of it, each with the number of its last record.
    holders: dict[int, int]

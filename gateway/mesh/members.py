"""The gateways of a site."""

import msgspec


class Member(msgspec.Struct, frozen=True):
    """A gateway that is removed and invited again is another member, though it may have the same name."""

    id: int
    name: str
    host: str
    port: int
    # Self-signed, in PEM.
    certificate: str
    # One more than that of anyone its inviter knew.
    seniority: int = 0
    has_joined: bool = False
    is_removed: bool = False

    @property
    def login(self) -> str:
        """Its certificate's first DNS name."""
        return f"m{self.id:08x}"

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

"""What a drain writes into the key-value metadata of each of its Parquet files."""

import msgspec

LABEL_KEY = b"edge-gateway"


class Label(msgspec.Struct, frozen=True):
    """The file has some of the source's rows with `after < _seq <= until`, in that order."""

    gateway: str
    source: str
    origin: str
    after: int
    until: int

"""Cutting an input as a link might, and damaging one without atheris."""

import random
import zlib
from collections.abc import Sequence

_MOST_CUTS = 12
_EDGE_BYTES = b'\x00\x01\x7f\x80\xff\n\r ,"\\'


def pieces(data: bytes) -> list[bytes]:
    """Cut at places that the bytes themselves choose, so that a failure repeats. Some pieces are empty."""
    rng = random.Random(zlib.crc32(data))
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randint(1, _MOST_CUTS)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def mutated(seeds: Sequence[bytes], rng: random.Random) -> bytes:
    """A seed with a few bytes flipped, replaced, dropped, repeated or taken from another."""
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.randint(1, 4)):
        at, size, other = rng.randint(0, len(data)), rng.choice((1, 1, 2, 4, 16)), rng.choice(seeds)
        start = rng.randint(0, len(other))
        data[at : at + size] = rng.choice(
            (
                bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + size]),
                rng.randbytes(size),
                bytes([rng.choice(_EDGE_BYTES)]) * size,
                b"",
                data[at : at + size] * rng.choice((2, 3, 100)),
                other[start : start + rng.randint(1, 64)],
            )
        )
    return bytes(data)

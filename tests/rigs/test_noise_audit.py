import random

import pytest

from hil.failure import Failure
from hil.firmware.link import Noise
from hil.noise.audit import Account, Overflow, audit, reading
from hil.noise.witness import Run

# The first run ends with readings 6 and 7, and the report about 8 and 9, unacknowledged.
RUNS = [Run(refused=[range(2, 5), range(8, 10)], offered=10, pending=3), Run(offered=2, pending=0)]
FIRST = [reading(0, 0), reading(0, 1), Overflow(3), reading(0, 5)]
SECOND = [reading(1, 0), reading(1, 1)]


def test_every_reading_is_accounted_for():
    assert audit(RUNS, FIRST + SECOND) == Account(5, 3, 2, 2, 0)
    assert audit(RUNS, [*FIRST, reading(0, 6), *SECOND]) == Account(6, 3, 1, 2, 1)


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(FIRST[:-1] + SECOND, id="an acknowledged reading is lost at a reset"),
        pytest.param(FIRST + SECOND[:1], id="the last is missing"),
        pytest.param(FIRST + FIRST[-1:] + SECOND, id="one twice"),
        pytest.param(FIRST + SECOND + SECOND[-1:], id="the last twice"),
        pytest.param([*FIRST, reading(0, 6)._replace(hash=1), *SECOND], id="a wrong value"),
        pytest.param([*FIRST, reading(0, 7), *SECOND], id="a gap"),
        pytest.param([*FIRST[:2], Overflow(2), FIRST[3], *SECOND], id="a wrong count"),
        pytest.param([*FIRST[:2], FIRST[3], *SECOND], id="an overflow is not reported"),
        pytest.param(FIRST + SECOND[::-1], id="out of order"),
    ],
)
def test_the_audit_notices(stored):
    with pytest.raises(Failure):
        audit(RUNS, stored)


def test_noise_does_what_it_counts():
    noise = Noise(random.Random(1))
    assert noise.spoil(b"clean") == b"clean"
    noise.share = 0.01
    spoiled = b"".join(noise.spoil(bytes(100)) for _ in range(1_000))
    assert 900 < noise.done.total() < 1_100
    assert len(spoiled) == 100_000 + noise.done["repeated"] - noise.done["dropped"]
    assert sum(byte.bit_count() for byte in spoiled) == noise.done["flipped"]

"""Every fuzzing target, without atheris: on its seeds, and on seeded damage to them."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.mqtt import protocol
from hil.fuzz import targets
from hil.fuzz.inputs import mutated, pieces

MUTATIONS = 3_000


def exercise(name):
    target, rng = targets.load(name), random.Random(name)
    seeds = list(target.seeds())
    assert seeds and seeds == list(target.seeds())
    for data in [b"", *seeds, *(mutated(seeds, rng) for _ in range(MUTATIONS))]:
        try:
            target.run(data)
        except Exception as error:
            error.add_note(f"the input was {data!r}")
            raise


@pytest.mark.parametrize("name", targets.names())
def test_damaged_seeds_break_nothing(name):
    exercise(name)


@pytest.mark.parametrize(
    ("function", "faulty"), [("_checked_topic", lambda topic: topic), ("_checked_filter", lambda text: text)]
)
def test_the_mqtt_target_notices_a_missing_check(monkeypatch, function, faulty):
    monkeypatch.setattr(protocol, function, faulty)
    with pytest.raises((AssertionError, UnicodeDecodeError)):
        exercise("mqtt")


def test_pieces_make_up_the_input_and_repeat():
    data = bytes(range(200))
    assert b"".join(pieces(data)) == data
    assert pieces(data) == pieces(data) != [data]


def test_a_kept_input_is_replayed(tmp_path):
    (kept := tmp_path / "crash").write_bytes(next(iter(targets.load("mqtt").seeds())))
    command = [sys.executable, "-m", "hil.fuzz", "mqtt", "--replay", kept]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=True)
    assert result.stdout == f"{kept} passes\n"

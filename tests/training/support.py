"""Small simulated sites."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gateway.bundles.format import read_bundle
from gateway.bundles.make import model_of
from gateway.core.frame import Frame

START = 1_700_000_000
FILES = ("--input", "readings=readings.jsonl")


class Result(NamedTuple):
    status: int
    out: str
    err: str


def plant(train, model='inputs = ["a", "b"]', pipeline="", sql="SELECT machine, a, b, truth FROM readings"):
    return f"""
[streams.readings]
time = "ts"
fields = {{ ts = "time", machine = "text", a = "float", b = "float", truth = "float" }}

[models.m]
path = "m.bundle"
{model}

[models.m.train]
{train}

[pipelines.health]
sql = "{sql}"
model = "m"
{pipeline}
"""


def healthy(count=300, machines=("one", "two"), seed=0, start=START):
    """Each machine runs 100 higher in `a` than the one before."""
    dice = np.random.default_rng(seed)
    return [
        {"ts": start + step, "machine": name, "a": dice.normal(100 * place), "b": dice.normal(5, 0.1), "truth": 0}
        for step in range(count)
        for place, name in enumerate(machines)
    ]


def write_rows(rows, name="readings.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_site(config, rows=()):
    Path("gateway.toml").write_text(config)
    write_rows(rows)


def bundle_in(file="m.bundle"):
    return read_bundle(Path(file).read_bytes(), 2**30)


def answers(file="m.bundle", **columns):
    frame = Frame({"_seq": range(len(next(iter(columns.values())))), **columns})
    outputs = model_of(bundle_in(file)).score(frame)[0]
    return {name: list(values) for name, values in outputs.items()}

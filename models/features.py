"""Features for training come from a site's own SQL, run by the gateway's engine, so they equal those it serves."""

import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.config.dataflow import Pipeline
from gateway.config.load import load_settings
from gateway.core.engine import Engine
from gateway.core.log import Instant, Origin
from gateway.core.site import Site
from gateway.store.database import open_writer


def model_inputs(site: Path, pipeline: str, events: Iterable[tuple[Origin, object]]) -> NDArray[np.float32]:
    """A row for each event, of what the pipeline hands to its model."""
    settings = load_settings(site / "gateway.toml")
    scored = settings.pipelines[pipeline]
    assert scored.model
    inputs = settings.models.pop(scored.model).inputs
    settings.pipelines = {"features": Pipeline(sql=scored.sql)}
    encoded = [(origin, msgspec.json.encode(body)) for origin, body in events]
    with tempfile.TemporaryDirectory() as folder, closing(open_writer(Path(folder) / "scratch.db")) as db:
        Engine(Site(settings), db, time.monotonic).process(encoded, Instant(0, 0))
        return np.array(db.execute(f"SELECT {', '.join(inputs)} FROM features ORDER BY _seq").fetchall(), np.float32)

"""Holds the Parquet files and the replicated tables against what the devices were told."""

from collections.abc import Mapping, Sequence
from typing import Any

import duckdb

from hil.drains.upstreams import Folder
from hil.failure import Failure, require
from hil.soak.devices import reading
from hil.soak.site import Member

_ALARMS = "SELECT key, raised_at, cleared_at FROM alarms WHERE name = 'high' ORDER BY 1, 2, 3"


class Expected:
    """For each gateway, how many readings it acknowledged to its MQTT devices and to its board."""

    def __init__(self, readings: Mapping[str, int], temperatures: Mapping[str, int]) -> None:
        self.readings, self.temperatures = readings, temperatures
        totals: dict[str, tuple[int, int, int]] = {}
        for sender, count in readings.items():
            for n in range(count):
                machine, x = reading(sender, n)
                so_far, total, highest = totals.get(machine, (0, 0, 0))
                totals[machine] = so_far + 1, total + x, max(highest, n)
        self.totals = sorted((machine, *row) for machine, row in totals.items())


def audit_replicas(members: Sequence[Member], expected: Expected) -> None:
    alarms = members[0].sql(_ALARMS)
    for member in members:
        name, totals = member.name, member.sql("SELECT machine, readings, total, highest FROM totals")
        wrong = sorted(set(totals) ^ set(expected.totals))
        require(not wrong, f"`totals` at {name} is not what the readings give: one of each pair is wrong, {wrong[:4]}")
        heard = dict(member.sql("SELECT sender, readings FROM heard"))
        require(heard == expected.readings, f"{name} has heard {heard} of the stream, not {expected.readings}")
        require(member.sql(_ALARMS) == alarms, f"the alarms at {name} are not those at {members[0].name}")


def audit_lake(lake: Folder, members: Sequence[Member], expected: Expected) -> None:
    counts = {"readings": expected.readings, "scores": expected.readings, "temperatures": expected.temperatures}
    for source, by_gateway in counts.items():
        for name, count in by_gateway.items():
            _audit_numbers(lake, source, name, count)
    for source in ("readings", "scores"):
        totals = _ask(lake, "SELECT machine, count(*), sum(x), max(n) FROM {} GROUP BY 1 ORDER BY 1", source)
        require(totals == expected.totals, f"`{source}` in Parquet does not add up to the readings")
    wrong = "SELECT _gateway, n, x, y, _model_version FROM {} WHERE y IS DISTINCT FROM x * _model_version::INT LIMIT 1"
    require(not (rows := _ask(lake, wrong, "scores")), f"a score is not that of its model's version: {rows}")
    versions = dict(_ask(lake, "SELECT _gateway, max(_model_version::INT) FROM {} GROUP BY 1", "scores"))
    pushed = {member.name: member.version for member in members}
    require(versions == pushed, f"the last versions to score were {versions}, and the last pushed {pushed}")


def control(lake: Folder, members: Sequence[Member], expected: Expected) -> str:
    """Takes one reading out of the lake. The audit must miss it, or it proves nothing."""
    file = min((lake.root / "readings").rglob("*.parquet"))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as db:
        db.execute("CREATE TABLE rest AS FROM read_parquet(?, hive_partitioning = false) OFFSET 1", [str(file)])
        db.table("rest").write_parquet(str(file))
    try:
        audit_lake(lake, members, expected)
    except Failure as failure:
        return str(failure)
    raise Failure("the audit passed with a reading taken out of Parquet")


def _audit_numbers(lake: Folder, source: str, name: str, count: int) -> None:
    query = f"""
        SELECT coalesce(wanted, n), coalesce(copies, 0), wanted IS NULL FROM range({count}) AS numbers(wanted)
        FULL JOIN (SELECT n, count(*) AS copies FROM {{}} WHERE _gateway = '{name}' AND n >= 0 GROUP BY n) ON n = wanted
        WHERE copies IS DISTINCT FROM 1 OR wanted IS NULL ORDER BY 1
    """
    if wrong := _ask(lake, query, source):
        n, copies, is_stray = wrong[0]
        fault = "was never sent" if is_stray else f"was acknowledged, and is there {copies} times"
        raise Failure(f"{name}'s `{source}` in Parquet: number {n} {fault} ({len(wrong):,} of {count:,} are wrong)")


def _ask(lake: Folder, query: str, source: str) -> list[Any]:
    return lake.query(query, source)[1]

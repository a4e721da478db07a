"""`gateway status`."""

from datetime import timedelta
from typing import Any

from gateway.cli import drain, peer_list
from gateway.cli.client import call
from gateway.cli.model_list import in_a_line
from gateway.cli.output import Table, as_cell, print_json
from gateway.config.settings import Settings
from gateway.errors import GatewayError


def run_status(settings: Settings, as_json: bool) -> None:
    (status,) = call(settings, "/v1/status")
    if as_json:
        print_json(status)
    else:
        _print_for_people(status)
    if status["stalled"]:
        raise GatewayError(f"the gateway acknowledges nothing: {status['stalled']}")


def _print_for_people(status: dict[str, Any]) -> None:
    uptime = timedelta(seconds=status["uptime_seconds"])
    print(f"edge-gateway {status['version']}, process {status['pid']}, up {uptime}. Counts are since it started.")
    sizes = f"{status['database_bytes'] / 2**20:,.1f} MiB, write-ahead log {status['wal_bytes'] / 2**20:,.1f} MiB"
    print(f"database  {sizes}, {status['commits']:,} commits")
    if (latency := status["latency"])["p50_ms"] is not None:
        print(f"latency   {latency['p50_ms']:,.1f} ms at the median, {latency['p99_ms']:,.1f} ms at p99, just now")
    print(f"disk      {_disk(status['disk'])}")
    print(f"http      {status['http']['url']}{_counts(status['http'], always='')}")
    if mqtt := status["mqtt"]:
        print(f"mqtt      {mqtt['url']}{_counts(mqtt, always='connections')}")
    for name, source in status["sources"].items():
        state = "connected" if source["connected"] else "NOT CONNECTED"
        state += f" ({as_cell(source['problem'])})" if source["problem"] else ""
        print(f"source    {name}, {source['url']}, {state}{_counts(source, always='queued')}")
    for model in status["models"].values():
        print(f"model     {in_a_line(model)}")
    if site := status.get("peers"):
        print(f"site      {peer_list.in_a_line(site)}")
        if site["unconfigured"]:
            print(f"site      {peer_list.unconfigured(site)}")
        for name, member in site["members"].items():
            print(f"peer      {peer_list.member_in_a_line(name, member)}")
    for name, each in status["drains"].items():
        print(f"drain     {drain.in_a_line(name, each)}")
    if status["open_alarms"]:
        print(f"alarms    {status['open_alarms']:,} open")
    if set_aside := status["rules"]["set_aside"]:
        print(f"rules     {set_aside:,} SET ASIDE: see `gateway alarms rules`")
    for section in ("streams", "pipelines"):
        rows = {name: {k: v for k, v in each.items() if isinstance(v, int)} for name, each in status[section].items()}
        if rows:
            print()
            columns = [section[:-1], *(name.replace("_", " ") for name in next(iter(rows.values())))]
            Table(columns).print([[name, *counts.values()] for name, counts in rows.items()])


def _disk(disk: dict[str, Any]) -> str:
    line = f"{disk['used_bytes'] / 2**20:,.0f} of {disk['budget_bytes'] / 2**20:,.0f} MiB"
    line += f", {disk['state'].upper()} ({disk['problem']})" if disk["problem"] else ""
    deleted = sum(disk["deleted_early"].values())
    return line + f", rows deleted early: {deleted:,}" * bool(deleted)


def _counts(report: dict[str, Any], always: str) -> str:
    shown = [(name, value) for name, value in report.items() if type(value) is int and (value or name == always)]
    return "".join(f", {name.replace('_', ' ')}: {value:,}" for name, value in shown)

"""A site's members, in words."""

from typing import Any

from gateway.cli.output import Table, as_cell

_COUNTS = ("conflicts", "reversals", "borrows", "unconfirmed", "snapshots")


def in_a_line(site: dict[str, Any]) -> str:
    return as_cell(f"{site['name']}, at {site['address']}, is {site['state']}{_problem(site)}")


def member_in_a_line(name: str, member: dict[str, Any]) -> str:
    state = _state(member) if member["state"] in ("connected", "invited") else _state(member).upper()
    behind = "".join(f", {count}: {member[count]:,}" for count in ("unsent", "unreceived") if member[count])
    lag = "" if member["state"] == "invited" else f", lag {member['lag_seconds']:,.2f} s"
    return as_cell(f"{name}, {member['address']}, {state}{_problem(member)}{lag}{behind}")


def unconfigured(site: dict[str, Any]) -> str:
    return as_cell(f"peers replicate what this configuration does not: {', '.join(site['unconfigured'])}")


def print_site(site: dict[str, Any]) -> None:
    print(in_a_line(site))
    print(f"log: {site['log_records']:,} records, {site['log_bytes'] / 2**20:,.1f} MiB")
    counts = "".join(f", {name}: {site[name]:,}" for name in _COUNTS if site[name])
    print(f"since the start: {site['records_written']:,} records written, {site['records_applied']:,} applied{counts}")
    if site["unconfigured"]:
        print(unconfigured(site))
    if site["members"]:
        print()
        columns = ["peer", "address", "state", "heard (s ago)", "lag (s)", "unsent", "unreceived", "problem"]
        Table(columns).print([_row(name, member) for name, member in site["members"].items()])
    elif site["state"] != "removed":
        print("It has no peers. Add one with `gateway peer invite NAME ADDRESS`.")


def _row(name: str, member: dict[str, Any]) -> list[Any]:
    heard = "never" if member["heard_seconds_ago"] is None else round(member["heard_seconds_ago"], 1)
    behind = [round(member["lag_seconds"], 2), member["unsent"], member["unreceived"]]
    return [name, member["address"], _state(member), heard, *behind, member["problem"] or ""]


def _state(member: dict[str, Any]) -> str:
    return f"{member['state']}{', frozen' * member['is_frozen']}"


def _problem(report: dict[str, Any]) -> str:
    return f" ({report['problem']})" if report["problem"] else ""

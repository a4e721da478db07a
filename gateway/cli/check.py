"""`gateway check`."""

import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import msgspec

from gateway.cli.output import as_cell, print_json
from gateway.cli.rules import in_a_line
from gateway.config import packaged
from gateway.config.settings import Settings
from gateway.config.types import paths_in
from gateway.core.assembly import assemble
from gateway.core.crashes import Crashes
from gateway.core.replicated import summed_tables
from gateway.core.schedule import Schedule
from gateway.core.schema import check_schema
from gateway.core.site import Site
from gateway.core.usersql import UserSql
from gateway.drains.orders import check_drains
from gateway.errors import located
from gateway.lifecycle.fetching.catalog import check_fetching
from gateway.rules.book import RuleBook
from gateway.rules.listing import list_rules
from gateway.sources.catalog import check_source
from gateway.store.database import inspecting
from gateway.times import SECOND
from gateway.tls import http_certificate, server_context


def run_check(settings: Settings, as_json: bool) -> None:
    book = RuleBook.load(Site(settings))
    site = book.site
    with located(file=str(settings.file)):
        if settings.mqtt.enabled and settings.mqtt.tls:
            server_context(settings.mqtt.tls)
        http_certificate(settings.http)
        for name in settings.sources:
            check_source(name, site)
        for name in settings.models:
            check_fetching(name, settings)
        check_drains(settings)
    with inspecting(settings.database) as db:
        if db:
            check_schema(db, site)
    for report in _describe(site):
        if as_json:
            print_json(report)
        else:
            print(f"{report['kind']} {report['name']}: {'; '.join([_summary(report), *_replication(report)])}")
    if warning := settings.http.warning:
        print(f"warning: {warning}", file=sys.stderr)
    if hidden := packaged.hidden(settings.file, paths_in(settings)):
        print(f"warning: {'. '.join(hidden)}", file=sys.stderr)
    for rule in (msgspec.to_builtins(each) for each in list_rules(book) if each.origin == "console"):
        if as_json:
            print_json({"kind": "rule"} | rule)
        else:
            print(as_cell(f"rule {rule['name']}: on {rule['pipeline']}, kept in {book.file}; {in_a_line(rule)}"))
    if not as_json:
        print(f"{settings.file} is valid")


def _describe(site: Site) -> Iterator[dict[str, Any]]:
    with closing(sqlite3.connect(":memory:")) as unused:
        schedule = Schedule(list(assemble(site, UserSql(unused, time.monotonic, 0), Crashes(unused))))
    for name, stream in site.streams.items():
        source, topic = stream.config.source, stream.pattern and stream.pattern.text
        if topic is None and source in site.settings.brokers:
            source = None
        wait = stream.config.wait_for_peer
        yield {
            "kind": "stream",
            "name": name,
            "source": source,
            "topic": topic,
            "columns": stream.columns,
            "replicate": stream.config.replicate,
            "wait_for_peer_seconds": None if wait is None else wait / SECOND,
        }
    for name in site.tables:
        merging = site.merging.get(name)
        yield {
            "kind": "table",
            "name": name,
            "columns": site.catalog[name],
            "replicate": merging is not None,
            "key": merging and merging.keys,
            "rules": merging and merging.rules,
            "is_rowid": merging and merging.is_rowid,
        }
    for name, pipeline in site.pipelines.items():
        in_turn = [step for step in schedule.in_turn if step.owner == name]
        yield {
            "kind": "pipeline",
            "name": name,
            "from": list(pipeline.query.sources),
            "columns": pipeline.columns,
            "event_by_event": [step.stage for step in in_turn],
            "shared_tables": sorted({table for step in in_turn for table in schedule.shared.get(step, ())}),
            "adds_at_every_gateway": summed_tables(pipeline, site.merging) if _is_timed(name, site) else [],
        }
    for name, drain in site.settings.drains.items():
        yield {"kind": "drain", "name": name, "from": drain.sources, "url": drain.shown_url}


def _is_timed(name: str, site: Site) -> bool:
    """Whether a timer drives the pipeline, or one before it."""
    pipeline = site.pipelines.get(name)
    return pipeline is not None and (
        bool(pipeline.every) or any(_is_timed(each, site) for each in pipeline.query.sources)
    )


def _replication(report: dict[str, Any]) -> Iterator[str]:
    if report.get("rules") is not None:
        rules = ", ".join(f"{column}: {rule}" for column, rule in report["rules"].items())
        yield f"replicated by {', '.join(report['key'])}" + (f" ({rules})" if rules else "")
        if report["is_rowid"]:
            yield f"give {report['key'][0]} in every INSERT, or two gateways will make up the same one"
    elif report.get("replicate"):
        yield "replicated"
    if wait := report.get("wait_for_peer_seconds"):
        yield f"acknowledgements wait up to {wait * 1000:,g} ms for a peer"
    if tables := report.get("adds_at_every_gateway"):
        yield f"the timer runs at every gateway, so what it adds to {', '.join(tables)} is added once by each"


def _summary(report: dict[str, Any]) -> str:
    if report["kind"] == "drain":
        return f"from {', '.join(report['from'])}, to {report['url']}"
    columns = f"{len(report['columns'])} column{'s' * (len(report['columns']) != 1)}"
    if report["kind"] == "stream":
        where = " on ".join(filter(None, [report["topic"], report["source"] and f"source {report['source']}"]))
        return f"{columns}, from {where or 'HTTP only'}"
    if report["kind"] == "table":
        return columns
    how = "runs over whole batches"
    if report["event_by_event"]:
        shared = ", ".join(report["shared_tables"])
        why = f"another stage shares {shared}" if shared else "it lies between stages that share a table"
        how = f"runs event by event ({', '.join(report['event_by_event'])}), because {why}"
    return f"{columns}, from {', '.join(report['from']) or 'a timer'}; {how}"

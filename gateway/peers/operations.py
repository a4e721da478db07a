"""Making and changing a site. A gateway that is in none loads nothing more of replication than this."""

import asyncio
import sqlite3
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from msgspec.structs import replace

from gateway.core.meta import read_meta
from gateway.core.replication import Replicate
from gateway.core.site import Site
from gateway.daemon.runner import Runner
from gateway.errors import ConfigError, GatewayError, suggest
from gateway.mesh.members import MEMBER, Member, Standing, add_member, remove_member
from gateway.peers.identity import (
    Identity,
    as_invitation,
    checked_name,
    from_invitation,
    identity_file,
    parse_address,
    write_identity,
)
from gateway.values import quoted

if TYPE_CHECKING:
    from gateway.peers.service import Peering

MOST_MEMBERS = 64

Result = TypeVar("Result")


def open_peering(site: Site, db: sqlite3.Connection) -> "Peering | None":
    if not identity_file(site.settings.data_dir).exists() and read_meta(db, MEMBER) is None:
        return None
    from gateway.peers.service import Peering

    return Peering(site, db)


class PeerOperations:
    def __init__(
        self,
        runner: Runner,
        peering: "Peering | None",
        rebuild_engine: Callable[[], None],
        fail: Callable[[BaseException | None], None],
    ) -> None:
        self._runner, self._peering, self._rebuild_engine, self._fail = runner, peering, rebuild_engine, fail
        self._task: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()

    @property
    def replicate(self) -> Replicate | None:
        return self._peering.replicate if self._peering else None

    def start(self) -> None:
        if self._peering:
            self._peering.attach(self._runner)
            self._task = asyncio.create_task(self._run(self._peering, self._task))
            self._task.add_done_callback(lambda task: None if task.cancelled() else self._fail(task.exception()))

    async def stop(self) -> None:
        if self._peering and self._task and not self._task.done():
            if not self._task.cancelling():
                await self._peering.flush()
                self._task.cancel()
            await asyncio.wait([self._task])

    def status(self) -> dict[str, Any] | None:
        return self._peering.report.status() if self._peering else None

    def health(self) -> Mapping[str, str | None]:
        return self._peering.report.health if self._peering else {}

    def names(self) -> Collection[str]:
        return self._peering.report.names if self._peering else ()

    async def create(self, name: str, address: str) -> dict[str, Any] | None:
        from gateway.peers.certificates import make_member

        me, key = make_member(checked_name(name), *parse_address(address), seniority=0)

        def found() -> None:
            if (peering := self._peering) and not (standing := peering.replica.standing).me.is_removed:
                fix = "Add others with `peer invite`." if peering.has_identity else "Remove the others first."
                if peering.has_identity or standing.others:
                    raise GatewayError(f"this gateway is in a site already, as `{standing.me.name}`\n  {fix}")
            self._enter(Identity(replace(me, has_joined=True), key, entry="create"))

        await self._change(found)
        return self.status()

    async def invite(self, name: str, address: str) -> str:
        from gateway.peers.certificates import make_member

        name, (host, port) = checked_name(name), parse_address(address)

        def admit() -> Identity:
            standing = self._standing()
            if not self._has_identity():
                fix = "Restore it, or run this on another. With no other, run `gateway peer create` again."
                raise GatewayError(f"this gateway's folder peers/ is lost, so nobody could reach it\n  {fix}")
            present = [standing.me, *standing.others.values()]
            for each in (each for each in present if each.name == name or (each.host, each.port) == (host, port)):
                fix = f"If it has lost its data or its invitation, run `gateway peer remove {each.name}` first."
                raise GatewayError(f"the site has `{each.name}` at {each.address} already\n  {fix}")
            if len(present) >= MOST_MEMBERS:
                raise GatewayError(f"a site has at most {MOST_MEMBERS} gateways")
            member, key = make_member(name, host, port, 1 + max(each.seniority for each in standing.members.values()))
            self._write(lambda db: add_member(db, member))
            return Identity(member, key, present)

        return as_invitation(await self._change(admit))

    async def join(self, invitation: str, rows: Literal["replace", "merge"] | None) -> dict[str, Any] | None:
        identity = from_invitation(invitation)
        identity.entry = rows or "replace"

        def enter() -> None:
            engine, standing = self._runner.engine, self._peering and self._peering.replica.standing
            if standing and standing.id == identity.me.id:
                raise GatewayError("this gateway has joined with that invitation already")
            if standing and standing.id == identity.others[0].id and not standing.is_frozen and self._has_identity():
                raise GatewayError(f"this gateway wrote that invitation\n  Run this on `{identity.me.name}`.")
            if standing and rows != "replace":
                fix = "Add --replace to leave that site, and to drop its rows and all that it has not sent."
                raise GatewayError(f"this gateway has been in a site, as `{standing.me.name}`\n  {fix}")
            for table in engine.site.merging if rows is None else ():
                if engine.db.execute(f"SELECT 1 FROM {quoted(table)} LIMIT 1").fetchone():
                    fix = "Add --replace to drop them, or --merge to add them to the site's, balances and counters too."
                    raise GatewayError(f"the replicated table `{table}` has rows\n  {fix}")
            self._enter(identity)

        await self._change(enter)
        return self.status()

    async def remove(self, name: str, force: bool) -> dict[str, Any] | None:
        member, peering = _named(self._standing(), name), self._peering
        assert peering
        if not force and await peering.is_running(member.id):
            fix = f"Run this on `{name}` itself, or stop it first. With --force it could go on spending its share."
            raise GatewayError(f"`{name}` is running\n  {fix}")

        def expel() -> None:
            standing, connected = self._standing(), peering.replica.talk.connected()
            if member.id == standing.id and standing.partners and not connected and not force:
                fix = "Wait until one is. With --force, what they have not got from this gateway is lost to them."
                raise GatewayError(f"no peer is connected to take over\n  {fix}")
            self._write(lambda db: remove_member(db, member.id))

        await self._change(expel)
        if member.id == peering.replica.standing.id:
            await peering.flush()  # the operator may pull the plug next
        return self.status()

    async def _change(self, job: Callable[[], Result]) -> Result:
        async with self._changing:
            result = await self._runner.between_batches(job)
            await self._runner.between_batches(lambda: None)  # so the batch that logs it has committed
            return result

    def _has_identity(self) -> bool:
        return self._peering is not None and self._peering.has_identity

    def _standing(self) -> Standing:
        if not self._peering:
            raise GatewayError("this gateway is in no site\n  Begin one with `gateway peer create NAME ADDRESS`.")
        standing = self._peering.replica.standing
        if standing.me.is_removed or not standing.is_listed:
            state = "has been removed from" if standing.me.is_removed else "has yet to reach"
            raise GatewayError(f"this gateway {state} its site\n  Run this on another.")
        return standing

    def _write(self, change: Callable[[sqlite3.Connection], None]) -> None:
        with (db := self._runner.engine.db):
            db.execute("BEGIN IMMEDIATE")
            change(db)

    def _enter(self, identity: Identity) -> None:
        from gateway.peers.server import find_server

        engine = self._runner.engine
        find_server(engine.site.settings.peers)
        write_identity(engine.site.settings.data_dir, identity)
        if self._task:
            self._task.cancel()  # one more beat could write the former identity back
        try:
            self._peering = open_peering(engine.site, engine.db)
            self._rebuild_engine()
        except BaseException as error:
            # The old engine no longer fits the database. A start will finish this.
            self._runner.abandon()
            self._fail(error)
            raise
        self.start()

    async def _run(self, peering: "Peering", former: "asyncio.Task[None] | None") -> None:
        if former:
            await asyncio.wait([former])
        await peering.run()


def _named(standing: Standing, name: str) -> Member:
    present = [standing.me, *standing.others.values()]
    found = [each for each in present if name in (each.name, f"{each.name}@{each.login}")]
    if len(found) != 1:
        names = [f"{each.name}@{each.login}" for each in found] or [each.name for each in present]
        raise ConfigError(f"the site has {len(found) or 'no'} `{name[:100]}`", suggest(name[:100], names))
    return found[0]

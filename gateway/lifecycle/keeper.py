"""One model's versions: on the shelf first, and then in the slot that its pipelines score from."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from gateway.bundles import keys
from gateway.bundles.checker import Request
from gateway.bundles.format import Bundle, Refusal, read_bundle, too_large
from gateway.bundles.load import stored_version, superseded_file
from gateway.bundles.make import model_of
from gateway.bundles.shelf import Shelf, Stage, State
from gateway.core.site import Site
from gateway.errors import GatewayError
from gateway.lifecycle import changes
from gateway.lifecycle.deaths import DEATHS_ALLOWED, open_note
from gateway.lifecycle.processes import Checker
from gateway.scoring.model import Model
from gateway.scoring.slot import Needs, Trial, Version, misfit
from gateway.store.files import make_folder
from gateway.times import SECOND

log = logging.getLogger(__name__)

RETRAINED = "retraining"
Step = Callable[[State], State]


class Keeper:
    """The engine runs on the event loop too, so whatever is done to the slot falls between two batches."""

    def __init__(self, name: str, site: Site, changing: asyncio.Lock) -> None:
        """No reload happens while `changing` is held."""
        self.name, self._changing, self._checking = name, changing, asyncio.Lock()
        self._checker = Checker()
        self.shelf = Shelf(site.settings.data_dir, name)
        self.state = self.shelf.state()
        # Why the trial in progress has been stopped, until the shelf has that too.
        self.verdict: str | None = None
        # A reload has removed the model. If another brings it back, the shelf has a new keeper.
        self.is_retired = False
        self.refusals = 0
        self.last_refusal: str | None = None
        self._loaded: dict[str, Version] = {}
        self._unshelved: dict[str, bytes] = {}
        self._trial: tuple[int, Trial] | None = None
        self.adopt(site)

    def adopt(self, site: Site) -> None:
        """At the start, and after a reload. The slot has its live version already."""
        self.settings, self.config, self.slot = site.settings, site.settings.models[self.name], site.models[self.name]
        state = self.state
        if live := self.slot.live:
            self._loaded[live.label] = live
        if live and self.slot.fresh_file:
            (file_digest, bundle), self.slot.fresh_file = self.slot.fresh_file, None
            self._unshelved[bundle.digest] = bundle.to_bytes()
            state = changes.received(self._settled(), live.label, bundle.manifest, bundle.digest, "its file")
            state = replace(changes.live(state, live.label, on_probation=False), file_digest=file_digest)
        try:
            loaded = self._load(state, state.candidate, *state.earlier[-1:] * state.is_on_probation)
        except GatewayError as error:
            why = str(error).partition("\n")[0]
            state, loaded = changes.rolled_back(state, why, True) if state.candidate else changes.passed(state), {}
        state = changes.trimmed(state, self.config.updates.keep)
        if state != self.state:
            try:
                self._save(state)
            except GatewayError as error:
                log.warning("model %s: %s", self.name, error)
        self._install(state, loaded)

    async def offer(self, content: bytes, origin: str, stage: Stage | None = None, share: float | None = None) -> bool:
        """False if it is in use already. Raises Refusal, or GatewayError if the fault is not the bundle's."""
        try:
            async with self._checking:
                digest = await self._check(content, origin)
                if digest in self._digests_in_use():
                    return False
                bundle, model, file_digest = await asyncio.to_thread(self._opened, content, digest, origin)
                label = self.state.label_for(bundle.manifest.label, digest)
                arrive = self._arrival(bundle, label, origin, stage, share)
                await self.change(
                    lambda now: replace(arrive(now), file_digest=file_digest or now.file_digest),
                    (Version(label, model, bundle.manifest), digest, content),
                )
        except Refusal as refusal:
            raise self.refused(origin, str(refusal)) from None
        return True

    def refused(self, origin: str, reason: str) -> Refusal:
        """Counts and logs it."""
        self.refusals, self.last_refusal = self.refusals + 1, f"from {origin}: {reason}"
        log.warning("model %s: refused a bundle %s", self.name, " ".join(self.last_refusal.split()))
        return Refusal(f"refused: {reason}")

    async def change(self, step: Step, new: tuple[Version, str, bytes] | None = None) -> None:
        """If it raises, nothing has changed. It finishes even if the waiting is cancelled."""
        await asyncio.shield(self._change(step, new))

    async def roll_back(self) -> None:
        """A version that has been stopped still shows as in use, and is the one that is meant."""
        await self.change(lambda state: state if self.verdict else changes.rolled_back(state, "asked for"))

    def stop_trial(self, why: str) -> None:
        """From the next batch on, whether or not the disk can be written."""
        if self.slot.trial and self.verdict is None:
            self.verdict, self.slot.trial.is_stopped = why, True

    async def _change(self, step: Step, new: tuple[Version, str, bytes] | None) -> None:
        async with self._changing:
            if self.is_retired:
                raise GatewayError(f"the model `{self.name}` was removed by a reload meanwhile")
            state = changes.trimmed(step(self._settled()), self.config.updates.keep)

            def prepare() -> dict[str, Version]:
                labels = [state.live, state.candidate, *state.earlier[-1:] * state.is_on_probation]
                loaded = self._load(state, *labels, new=new and new[0])
                self._save(state, {new[1]: new[2]} if new else {})
                return loaded

            self._install(state, await asyncio.to_thread(prepare))

    def _settled(self) -> State:
        return changes.rolled_back(self.state, self.verdict, by_itself=True) if self.verdict else self.state

    def _arrival(self, bundle: Bundle, label: str, origin: str, stage: Stage | None, share: float | None) -> Step:
        def step(state: State) -> State:
            rules, retrain = self.config.updates, self.config.retrain if origin == RETRAINED else None
            if bundle.manifest.version < state.highest + (retrain is None):
                raise Refusal(f"version {state.highest} came while it was being checked")
            state = changes.received(state, label, bundle.manifest, bundle.digest, origin)
            if retrain:
                wait = rules.probation if rules.promote_after is None else rules.promote_after
                return changes.in_trial(state, label, 0, wait if retrain.promote else None)
            if (chosen := stage or ("canary" if share else rules.stage)) == "live":
                return changes.live(state, label, on_probation=rules.probation > 0)
            return changes.in_trial(state, label, (share or rules.canary) * (chosen == "canary"), rules.promote_after)

        return step

    async def _check(self, content: bytes, origin: str) -> str:
        limits, rules, spool = self.settings.limits, self.config.updates, self.shelf.folder / "incoming"
        if len(content) > limits.model_size:
            raise Refusal(too_large(limits.model_size))
        request = Request(
            file=str(spool),
            name=self.name,
            trusted_keys=rules.trusted_keys,
            own_key=str(keys.own_key_file(self.settings.data_dir)),
            highest=self.state.highest,
            in_use=self._digests_in_use(),
            is_retrained=origin == RETRAINED,
            needs=self._needs(),
            latency_limit=rules.max_latency,
            size_limit=limits.model_size,
            memory_limit=limits.model_check_memory,
            seconds_limit=max(1, limits.model_check_time // SECOND),
        )
        try:
            make_folder(spool.parent)
            await asyncio.to_thread(spool.write_bytes, content)
            digest = (await self._checker.check(request)).digest
        except OSError as error:
            raise GatewayError(f"cannot check the bundle in {spool.parent}: {error.strerror}") from None
        finally:
            with suppress(OSError):
                await asyncio.to_thread(spool.unlink)
        if digest in request.in_use and digest not in self._digests_in_use():
            raise Refusal("it was taken back while it was being checked")
        return digest

    def _opened(self, content: bytes, digest: str, origin: str) -> tuple[Bundle, Model, str | None]:
        """`train` writes to the model's path. Once that file is pushed, a restart must not take it up untried."""
        bundle = read_bundle(content, self.settings.limits.model_size)
        if bundle.digest != digest:
            raise GatewayError("another bundle took its place while it was being checked\n  Send it again.")
        is_update = origin != RETRAINED
        file_digest = superseded_file(self.name, self.settings, bundle.manifest.version) if is_update else None
        return bundle, model_of(bundle), file_digest

    def _digests_in_use(self) -> list[str]:
        state = self._settled()
        return [state.kept[label].digest for label in (state.live, state.candidate) if label]

    def _needs(self) -> Needs:
        return Needs(self.slot.outputs, bool(self.config.outputs), self.slot.offered)

    def _load(self, state: State, *labels: str | None, new: Version | None = None) -> dict[str, Version]:
        known, loaded = self._loaded | ({new.label: new} if new else {}), {}
        for label in filter(None, labels):
            loaded[label] = known.get(label) or stored_version(self.shelf, state, label)
            if unfit := misfit(loaded[label].model, self._needs()):
                raise GatewayError(f"version {label} no longer fits: {unfit}")
        return loaded

    def _save(self, state: State, new: dict[str, bytes] | None = None) -> None:
        try:
            for digest, content in (self._unshelved | (new or {})).items():
                self.shelf.put(digest, content)
            self._unshelved = {}
            self.shelf.save(state)
        except OSError as error:
            raise GatewayError(f"cannot write to {self.shelf.folder}: {error.strerror}") from None

    def _install(self, state: State, loaded: dict[str, Version]) -> None:
        slot, last = self.slot, self.state.history[-1:]
        for each in state.history[state.history.index(last[0]) + 1 if last and last[0] in state.history else 0 :]:
            log.info("model %s: version %s: %s%s", self.name, each.version, each.what, each.why and f" ({each.why})")
        if state.live:
            slot.live = loaded[state.live] = loaded.get(state.live) or self._loaded[state.live]
        if state.trial != self.state.trial:
            self.verdict = None
        self.state, self._loaded, limit = state, loaded, self.config.updates.max_latency
        deaths = 0
        if not state.candidate and not state.is_on_probation:
            self._trial = None
        elif self._trial is None or self._trial[0] != state.trial:
            new, old = (state.candidate, state.live) if state.candidate else (state.live, state.earlier[-1])
            self._trial = (state.trial, Trial(loaded[new or ""], loaded[old] if old else None, 0, limit))
            self._trial[1].note, deaths = open_note(self.shelf.folder / "running", state.trial)
        if self._trial:
            self._trial[1].share, self._trial[1].latency_limit = state.share if state.candidate else 1, limit
        slot.trial = self._trial and self._trial[1]
        if deaths >= DEATHS_ALLOWED:
            self.stop_trial(f"the gateway died {deaths} times in a row while it ran")

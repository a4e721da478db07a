"""Each step in a model's life, as a new state made from the old. Nothing here touches a file or a model."""

import time

from msgspec.structs import replace

from gateway.bundles.format import Manifest
from gateway.bundles.shelf import HISTORY_KEPT, Happening, Kept, State
from gateway.errors import GatewayError, suggest


def received(state: State, label: str, manifest: Manifest, digest: str, origin: str) -> State:
    kept = state.kept | {label: state.kept.get(label) or Kept(digest, origin, _now())}
    highest, revisions = max(state.highest, manifest.version), max(state.revisions, manifest.revision)
    return _noted(replace(state, kept=kept, highest=highest, revisions=revisions), label, "received", origin)


def in_trial(state: State, label: str, share: float, promote_after: int | None) -> State:
    """In shadow if `share` is 0. One trial runs at a time, so this ends any other."""
    if label != state.candidate:
        state = _next_trial(_without_candidate(state, f"version {label} came"))
    state = replace(state, candidate=label, share=share, promote_after=promote_after)
    return _noted(state, label, "canary" if share else "shadow", f"{share:.1%} of rows" if share else "")


def live(state: State, label: str, on_probation: bool, why: str = "") -> State:
    state = _next_trial(state if label == state.candidate else _without_candidate(state, f"version {label} came"))
    earlier = tuple(each for each in (*state.earlier, state.live) if each and each != label)
    is_on_probation = on_probation and state.live not in (None, label)
    state = replace(state, live=label, earlier=earlier, is_on_probation=is_on_probation, candidate=None, share=0)
    return _noted(state, label, "live", why)


def promoted(state: State, version: str | None, share: float | None, on_probation: bool) -> State:
    """Naming a version overrules whatever took it back, so it gets no probation."""
    if (label := version or state.candidate) is None:
        raise GatewayError("no version is in shadow or canary\n  Name one that is kept with --version.")
    if label not in state.kept:
        raise GatewayError(f"version {label[:100]} is not kept\n  {suggest(label[:100], state.kept)}")
    if share is None:
        return live(state, label, on_probation and version is None, "promoted")
    if label == state.live:
        raise GatewayError(f"version {label} is live")
    return in_trial(state, label, share, state.promote_after if label == state.candidate else None)


def passed(state: State) -> State:
    return _noted(replace(state, is_on_probation=False), state.live, "passed", "its probation is over")


def rolled_back(state: State, why: str, by_itself: bool = False) -> State:
    if not state.candidate and not state.earlier:
        raise GatewayError("there is no earlier version to go back to")
    trouble = f"version {state.candidate or state.live} was taken back: {why}" if by_itself else None
    if state.candidate:
        return replace(_next_trial(_without_candidate(state, why)), trouble=trouble)
    state = _noted(_next_trial(state), state.live, "rolled back", why)
    return _noted(
        replace(state, live=state.earlier[-1], earlier=state.earlier[:-1], trouble=trouble), state.earlier[-1], "live"
    )


def trimmed(state: State, keep: int) -> State:
    """Besides those in use: the last `keep` that were live, and as many that were taken back or never went live."""
    earlier = state.earlier[-keep:]
    in_use = {state.live, state.candidate, *earlier}
    others = [label for label in state.kept if label not in in_use and label not in state.earlier][-keep:]
    return replace(
        state, earlier=earlier, kept={each: k for each, k in state.kept.items() if each in {*in_use, *others}}
    )


def _without_candidate(state: State, why: str) -> State:
    if state.candidate is None:
        return state
    return _noted(replace(state, candidate=None, share=0), state.candidate, "dropped", why)


def _next_trial(state: State) -> State:
    return replace(state, trial=state.trial + 1, is_on_probation=False, promote_after=None, trouble=None)


def _noted(state: State, label: str | None, what: str, why: str = "") -> State:
    return replace(state, history=(*state.history, Happening(_now(), label, what, why))[-HISTORY_KEPT:])


def _now() -> int:
    return time.time_ns() // 1_000

"""The closed loop's first half: train on the hot rows, and offer the result if it is no worse than the live one."""

import asyncio
from contextlib import suppress

import msgspec

from gateway.errors import GatewayError
from gateway.lifecycle.keeper import RETRAINED, Keeper
from gateway.lifecycle.processes import run_module
from gateway.store.files import make_folder
from gateway.times import SECOND


class _Outcome(msgspec.Struct):
    accepted: bool
    why: str


async def retrain(keeper: Keeper) -> str:
    """Gives how it went, in words."""
    config, state, output = keeper.config.retrain, keeper.state, keeper.shelf.folder / "retrained"
    assert config
    arguments = ["gateway", "model", "train", config.pipeline or next(iter(keeper.slot.offered))]
    arguments += ["-c", str(keeper.settings.file.absolute()), "--output", str(output), "--json"]
    arguments += ["--version", str(state.highest), "--revision", str(state.revisions + 1)]
    try:
        make_folder(output.parent)
        status, printed, complaint = await run_module(
            [*arguments, "--skip-alarms", "--against-live"], config.timeout / SECOND
        )
        if status:
            return f"failed: {complaint or f'exit status {status}'}"
        outcome = msgspec.json.decode(printed.strip().rpartition(b"\n")[2], type=_Outcome)
        if not outcome.accepted:
            return f"not taken: {outcome.why}"
        if keeper.state.trial != state.trial:
            return "not taken: the model was changed meanwhile"
        await keeper.offer(await asyncio.to_thread(output.read_bytes), RETRAINED)
        return f"in shadow: {outcome.why}"
    except TimeoutError:
        return f"failed: it took over `timeout`, {config.timeout / SECOND:g} s"
    except (GatewayError, OSError, msgspec.DecodeError) as error:
        return f"failed: {error}"
    finally:
        with suppress(OSError):
            await asyncio.to_thread(output.unlink)

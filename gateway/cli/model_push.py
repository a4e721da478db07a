"""`gateway model push`."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from gateway.cli.options import AsJson, ConfigFile
from gateway.errors import ConfigError, GatewayError

if TYPE_CHECKING:
    from gateway.lifecycle.fetching.fleet import Door, Topic

TARGETS_AT_ONCE = 64
# No ONNX file can be larger.
_LARGEST_BUNDLE = 2**31
_Outcome = dict[str, Any]


def push(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A bundle.")],
    to: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="http(s)://GATEWAY, mqtt(s)://BROKER/TOPIC or a fleet file. Repeatable."),
    ] = None,
    stage: Annotated[
        Literal["shadow", "canary", "live"] | None, typer.Option(help="Default: each gateway's `updates.stage`.")
    ] = None,
    canary: Annotated[float | None, typer.Option(metavar="SHARE", help="Let it decide only this share.")] = None,
    token_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: $GATEWAY_TOKEN.")] = None,
    username: Annotated[str | None, typer.Option(metavar="NAME", help="For a broker.")] = None,
    password_file: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: $MQTT_PASSWORD.")] = None,
    ca: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the system's authorities.")] = None,
    cert: Annotated[Path | None, typer.Option(metavar="FILE", help="A client certificate.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long a target may be silent.")] = "5m",
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Send a bundle to this site's gateway, to others, or to a topic that gateways follow."""
    import asyncio

    from gateway.lifecycle.fetching.fleet import Access, Topic, read_targets

    query, seconds = _query(stage, canary), _seconds(timeout)
    access = Access(token_file=token_file, username=username, password_file=password_file, ca=ca, cert=cert, key=key)
    targets: list[Door | Topic] = read_targets(to, access) if to else [_own_gateway(config)]
    if query and any(isinstance(each, Topic) for each in targets):
        raise ConfigError("a topic carries no stage", "Gateways that follow it go by their own `updates.stage`.")
    if failed := asyncio.run(_push_all(targets, _sender(file, query, seconds), as_json)):
        raise GatewayError(f"{failed:,} of {len(targets):,} did not take it")


def _query(stage: str | None, canary: float | None) -> dict[str, str]:
    if canary is not None and not 0 < canary < 1:
        raise ConfigError("a share is above 0 and below 1, as in 0.1", key="--canary")
    if canary and stage in ("shadow", "live"):
        raise ConfigError(f"it cannot go with --stage {stage}", key="--canary")
    return {name: str(value) for name, value in {"stage": stage, "canary": canary}.items() if value}


def _seconds(timeout: str) -> float:
    from gateway.times import SECOND, parse_duration

    try:
        if (seconds := parse_duration(timeout) / SECOND) > 0:
            return seconds
    except ValueError:
        pass
    raise ConfigError('it should be a duration such as "30s"', key="--timeout")


def _own_gateway(config: Path | None) -> "Door":
    from aiohttp import Fingerprint

    from gateway.cli.client import own_token, running_daemon
    from gateway.config.load import load_settings
    from gateway.lifecycle.fetching.fleet import Door

    contact = running_daemon(settings := load_settings(config))
    pin = Fingerprint(bytes.fromhex(contact.http_certificate)) if contact.http_certificate else None
    return Door(contact.http_url, contact.http_url, {"Authorization": f"Bearer {own_token(settings)}"}, pin)


def _sender(file: Path, query: dict[str, str], seconds: float) -> Callable[["Door | Topic"], Awaitable[_Outcome]]:
    import msgspec

    from gateway.bundles.format import Refusal, read_bundle
    from gateway.lifecycle.fetching.fleet import Topic
    from gateway.lifecycle.fetching.sending import post, publish

    try:
        with file.open("rb") as stream:
            content = stream.read() if file.stat().st_size <= _LARGEST_BUNDLE else None
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    model, fault = "", "it is over 2 GiB, which no model can be"
    try:
        if content is not None:
            model = read_bundle(content, _LARGEST_BUNDLE).manifest.name
    except Refusal as refusal:
        fault = str(refusal)

    async def send(target: "Door | Topic") -> _Outcome:
        # No gateway would take it, and on a topic it would replace a good one.
        if not model or content is None:
            raise Refusal(fault)
        if isinstance(target, Topic):
            await publish(target, content, seconds)
            return {"result": "published"}
        answer = msgspec.structs.asdict(await post(target, model, content, query, seconds))
        return {"result": "accepted" if answer.pop("changed") else "unchanged", **answer}

    return send


async def _push_all(
    targets: "list[Door | Topic]", send: Callable[["Door | Topic"], Awaitable[_Outcome]], as_json: bool
) -> int:
    """Each line is printed as soon as it is known. Gives how many failed."""
    import asyncio

    from gateway.bundles.format import Refusal

    turns = asyncio.Semaphore(TARGETS_AT_ONCE)

    async def fails(target: "Door | Topic") -> bool:
        async with turns:
            try:
                outcome = await send(target)
            except GatewayError as error:
                result = "refused" if isinstance(error, Refusal) else "failed"
                outcome = {"result": result, "reason": " ".join(str(error).replace("\n", ". ", 1).split())}
        _print({"target": target.name, **outcome}, as_json)
        return "reason" in outcome

    return sum(await asyncio.gather(*map(fails, targets)))


def _print(outcome: _Outcome, as_json: bool) -> None:
    from gateway.cli.model_list import in_a_line
    from gateway.cli.output import as_cell, print_json

    if as_json:
        print_json(outcome)
    else:
        detail = in_a_line(outcome) if "live" in outcome else outcome.get("reason")
        print(as_cell(": ".join(filter(None, [outcome["target"], outcome["result"], detail]))))
    sys.stdout.flush()

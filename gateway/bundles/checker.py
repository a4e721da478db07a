"""Checks a bundle in a process of its own, which may hang or run out of memory at no cost to the daemon.

For each line of standard input, a `Request`, it forks, and then writes a line with the `Verdict`. Importing takes ten
times as long as checking, so updates that come close together share that.
"""

import importlib
import os
import resource
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gateway.bundles import keys
from gateway.bundles.format import Bundle, Manifest, Refusal, read_bundle
from gateway.bundles.make import model_of, reproduce, rows_of_tests
from gateway.errors import ConfigError, GatewayError
from gateway.scoring.model import Model
from gateway.scoring.slot import Needs, misfit

_TIMED_RUNS = 15


class Request(msgspec.Struct):
    file: str
    name: str
    trusted_keys: list[str]
    own_key: str
    # The highest version so far; and the digests of those that are in use, which may come again.
    highest: int
    in_use: list[str]
    # Whether the gateway has trained it itself, just now.
    is_retrained: bool
    needs: Needs
    latency_limit: int
    size_limit: int
    memory_limit: int
    seconds_limit: int


class Verdict(msgspec.Struct):
    refusal: str | None = None
    digest: str = ""
    # If the check gave no verdict: its exit status, or the signal that ended it, negated.
    death: int = 0


def check(request: Request) -> Verdict:
    """The cheap checks come first, and nothing of the model is parsed before the signature holds."""
    bundle = read_bundle(Path(request.file).read_bytes(), request.size_limit)
    manifest, own_key = bundle.manifest, Path(request.own_key)
    keys.verify(bundle, request.trusted_keys + ([keys.public_key(own_key)] if own_key.exists() else []))
    if manifest.name != request.name:
        raise Refusal(f"it is meant for the model `{manifest.name}`, not `{request.name}`")
    if bundle.digest in request.in_use:
        return Verdict(digest=bundle.digest)
    if manifest.version <= request.highest and not request.is_retrained:
        raise Refusal(
            f"it is version {manifest.label}, and this gateway has had version {request.highest}\n"
            f"  Give it --version {request.highest + 1}; or to go back, use `gateway model rollback`."
        )
    if not any(test.outputs for test in manifest.tests):
        raise Refusal("it has no test rows")
    model = _loaded(bundle)
    if unfit := misfit(model, request.needs):
        raise Refusal(unfit)
    reproduce(manifest, model)
    if (taken := _microseconds_a_row(manifest, model)) > request.latency_limit:
        raise Refusal(
            f"it takes {taken / 1e3:,.2f} ms for a row, and `max_latency` is {request.latency_limit / 1e3:g} ms"
        )
    return Verdict(digest=bundle.digest)


def _loaded(bundle: Bundle) -> Model:
    try:
        return model_of(bundle)
    except ConfigError as error:
        raise Refusal(str(error)) from None


def _microseconds_a_row(manifest: Manifest, model: Model) -> float:
    """Of the processor's time, which does not depend on how busy the box is."""
    times = []
    for run in range(_TIMED_RUNS):
        row = rows_of_tests(manifest, [manifest.tests[run * len(manifest.tests) // _TIMED_RUNS]])
        began = time.thread_time_ns()
        model.score(row)
        times.append((time.thread_time_ns() - began) / 1_000)
    return statistics.median(times)


def _limit(limits: Mapping[int, int]) -> None:
    for kind, value in limits.items():
        _, most = resource.getrlimit(kind)
        resource.setrlimit(kind, (value if most == resource.RLIM_INFINITY else min(value, most), most))


def _check_within_limits(request: Request) -> Verdict:
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _limit(
        {
            resource.RLIMIT_AS: in_use + request.memory_limit,
            resource.RLIMIT_CPU: request.seconds_limit,
            resource.RLIMIT_CORE: 0,
        }
    )
    try:
        return check(request)
    except GatewayError as error:
        is_out_of_memory = any(words in str(error) for words in ("bad_alloc", "Failed to allocate"))
        return Verdict(_out_of_memory(request) if is_out_of_memory else str(error))
    except MemoryError:
        return Verdict(_out_of_memory(request))
    except Exception as error:  # noqa: BLE001 - whatever a bundle makes go wrong is a reason to refuse it
        return Verdict(f"checking it failed: {error!r:.300}")


def _check_in_a_child(request: Request) -> bytes:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.dup2(2, 1)  # so that nothing which it prints passes for a verdict
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(msgspec.json.encode(_check_within_limits(request)))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        verdict = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return verdict if verdict and not status else msgspec.json.encode(Verdict(death=status or 1))


def main() -> None:
    importlib.import_module("cryptography.hazmat.primitives.serialization")
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_check_in_a_child(msgspec.json.decode(line, type=Request)) + b"\n")
        sys.stdout.buffer.flush()


def _out_of_memory(request: Request) -> str:
    return f"it needs more memory than limits.model_check_memory, {request.memory_limit:,} bytes"


if __name__ == "__main__":
    main()

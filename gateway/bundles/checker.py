"""Checks a bundle in a process of its own, which may hang or run out of memory at no cost to the daemon.

It reads a `Request` from standard input, and writes a `Verdict` to standard output.
"""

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
    microseconds_a_row: float = 0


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
    return Verdict(None, bundle.digest, taken)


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


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    _limit(
        {
            resource.RLIMIT_AS: in_use + request.memory_limit,
            resource.RLIMIT_CPU: round(time.process_time()) + request.seconds_limit,
            resource.RLIMIT_CORE: 0,
        }
    )
    try:
        verdict = check(request)
    except GatewayError as error:
        is_out_of_memory = any(words in str(error) for words in ("bad_alloc", "Failed to allocate"))
        verdict = Verdict(_out_of_memory(request) if is_out_of_memory else str(error))
    except MemoryError:
        verdict = Verdict(_out_of_memory(request))
    sys.stdout.buffer.write(msgspec.json.encode(verdict))


def _out_of_memory(request: Request) -> str:
    return f"it needs more memory than limits.model_check_memory, {request.memory_limit:,} bytes"


if __name__ == "__main__":
    main()

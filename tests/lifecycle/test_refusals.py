"""Each bad bundle is refused with its reason, and the old version goes on scoring."""

import io
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import onnx
import pytest

from gateway.bundles import keys
from gateway.bundles.format import Bundle, Refusal, read_bundle
from hil.fuzz.inputs import mutated
from hil.harness import Gateway, wait_until
from tests.lifecycle import support
from tests.lifecycle.support import bundle, greedy, launched, looping, push, scores, signed, site, state, times, untried

LIMITS = 'limits = { model_size = "1MB", model_check_time = "2s", model_check_memory = "200MB" }'
GOOD = bundle(times(2), 6)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    made = Gateway(tmp_path_factory.mktemp("refusals"), site('max_latency = "2ms"', top=LIMITS))
    yield launched(made, bundle(times(1), 5))
    made.kill()
    assert "Traceback" not in made.log


def tampered(gateway, **changes):
    genuine = read_bundle(signed(gateway, GOOD), 10**6)
    return replace(genuine, **changes).to_bytes()


def by_a_stranger(gateway):
    (file := gateway.folder / "stranger.key").write_bytes(keys.new_private_key())
    return keys.signed(GOOD, file).to_bytes()


def with_external_data(_):
    model = onnx.load_from_string(times(2))
    weights = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(weights, "weights.bin")
    weights.ClearField("raw_data")
    return untried(model.SerializeToString(), 6)


def changed(**fields):
    return Bundle.of(msgspec.structs.replace(GOOD.manifest, **fields), GOOD.onnx)


CASES = {
    "unsigned": (lambda _: GOOD.to_bytes(), "it is not signed"),
    "a stranger's": (by_a_stranger, "a key that is not trusted"),
    "model swapped": (lambda gateway: tampered(gateway, onnx=times(3)), "not the one that its manifest names"),
    "manifest edited": (
        lambda gateway: tampered(gateway, manifest_bytes=changed(version=7).manifest_bytes),
        "its signature is wrong",
    ),
    "truncated": (lambda gateway: signed(gateway, GOOD)[:-30], "cut short or damaged"),
    "empty": (lambda _: b"", "not a bundle"),
    "bare ONNX": (lambda _: times(2), "not a bundle"),
    "oversized": (lambda _: b"PK\3\4" + bytes(10**6), "over limits.model_size"),
    "oversized once unpacked": (lambda _: untried(bytes(50 * 10**6), 6), "over limits.model_size"),
    "for another model": (lambda _: bundle(times(2), 6, name="n"), "meant for the model `n`, not `m`"),
    "older": (lambda _: bundle(times(2), 4), "it is version 4, and this gateway has had version 5"),
    "the same version": (lambda _: bundle(times(2), 5), "has had version 5"),
    "from a newer release": (lambda gateway: tampered(gateway, manifest_bytes=b'{"format":2}'), "it has format 2"),
    "an unknown input": (lambda _: bundle(times(2), 6, inputs=["z"]), "takes `z`, which pipeline `p` does not select"),
    "text for a number": (lambda _: bundle(times(2), 6, inputs=["k"]), "takes a number for `k`"),
    "another output": (lambda _: bundle(times(2), 6, outputs=["risk"]), "should give `y` (float), and gives `risk`"),
    "one more output": (lambda _: changed(outputs={"y": "Y", "z": "Y"}), "also gives `z`"),
    "wrongly shaped": (lambda _: untried(times(2, width=3), 6), "`inputs` lists 1, but the model takes 3"),
    "not ONNX": (lambda _: untried(b"words", 6), "not an ONNX model"),
    "external data": (with_external_data, "external tensor data"),
    "no test rows": (lambda _: changed(tests=[]), "no test rows"),
    "a wrong answer": (
        lambda _: untried(times(0.1), 6, y=0.9),
        "test row 1 expects `y` to be 0.9, and its model gives 0.1",
    ),
    "slow": (lambda _: untried(looping(always=10_000), 6), "`max_latency` is 2 ms"),
    "hanging": (lambda _: untried(looping(always=2**60), 6), ("ran for more than 2 s", "may never finish")),
    "greedy": (lambda _: untried(greedy(10**8), 6), "more memory than limits.model_check_memory"),
}


@pytest.mark.parametrize("case", CASES)
def test_refused(gateway, case):
    make, words = CASES[case]
    error = push(gateway, make(gateway))
    assert error.startswith("refused: ")
    assert any(each in error for each in ([words] if isinstance(words, str) else words)), error
    assert (scores(gateway, 3), state(gateway)["live"]) == ([3], "5")
    assert len(list((gateway.data_dir / "models" / "m").iterdir())) == 2


def test_a_check_that_never_ends_is_stopped_by_its_time_limit(site_of_own):
    assert "limits.model_check_time, 1 s" in push(site_of_own, untried(looping(always=2**60), 6))


@pytest.fixture
def site_of_own(tmp_path):
    made = Gateway(tmp_path, site(top='limits.model_check_time = "1s"'))
    yield launched(made)
    made.kill()


def test_no_damage_gives_another_model():
    rng, stored = random.Random(1), io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        archive.writestr("manifest.json", GOOD.manifest_bytes)
        archive.writestr("model.onnx", GOOD.onnx)
    refused = 0
    for _ in range(3_000):
        try:
            assert read_bundle(mutated([GOOD.to_bytes(), stored.getvalue()], rng), 10**6) == GOOD
        except Refusal:
            refused += 1
    assert refused > 2_500


def test_only_the_bytes_that_were_checked_go_live(site):
    gateway = support.launched(site(support.site()))
    spool, good = gateway.data_dir / "models" / "m" / "incoming", support.signed(gateway, bundle(times(2), 2))
    unsigned = bundle(times(3), 3).to_bytes()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(push, gateway, unsigned)
        # As a keeper might that a reload has replaced, and that still had a bundle waiting.
        wait_until(lambda: answer.done() or (spool.exists() and spool.stat().st_size))
        spool.write_bytes(good)
        assert isinstance(answer.result(), str)
    assert scores(gateway, 1) == [1]

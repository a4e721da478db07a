import json
import subprocess
import zipfile

import pytest

from gateway.bundles.format import read_bundle
from hil.harness import COMMAND
from tests.lifecycle import support
from tests.lifecycle.support import failing_from_10, push, scores, times


@pytest.fixture
def model(tmp_path):
    """Runs `gateway model …` in a folder with no site, and gives all that it prints."""
    (tmp_path / "m.onnx").write_bytes(times(2))

    def run(*arguments):
        done = subprocess.run([*COMMAND, "model", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    return run


PACK = ("pack", "m", "m.onnx", "--inputs", "x", "--outputs", "y")


def manifest(folder):
    return read_bundle((folder / "m.bundle").read_bytes(), 10**6).manifest


def test_a_model_packed_elsewhere_is_taken_by_a_gateway_that_trusts_the_key(model, site, tmp_path):
    public = model("keygen", "fleet.key").strip()
    assert (model("keygen", "fleet.key").strip(), (tmp_path / "fleet.key").stat().st_mode & 0o77) == (public, 0)
    assert "not signed" in model(*PACK)
    packed = json.loads(model("pack", "m", "m.bundle", "--key", "fleet.key", "--json"))
    assert (packed["version"], packed["key"]) == ("2", public)
    assert zipfile.ZipFile(tmp_path / "m.bundle").read("model.onnx") == times(2)
    gateway = support.launched(site(support.site(f'trusted_keys = ["{public}"]')))
    assert (push(gateway, (tmp_path / "m.bundle").read_bytes())["live"], scores(gateway, 4)) == ("2", [8])


def test_a_site_gives_the_names_the_key_and_the_version(site, tmp_path):
    gateway = support.launched(site(support.site(model='inputs = ["x"]\noutputs = ["y"]')))
    (file := tmp_path / "new.onnx").write_bytes(times(3))
    gateway.cli("model", "pack", "m", file, "-o", tmp_path / "new.bundle")
    assert push(gateway, (tmp_path / "new.bundle").read_bytes())["live"] == "2"


def test_rows_give_statistics_and_their_answers_catch_a_faulty_export(model, tmp_path):
    (tmp_path / "right.csv").write_text("x,y\n" + "".join(f"{n},{2 * n}\n" for n in range(101)))
    (tmp_path / "wrong.csv").write_text("X;Y\n1;2\n2;5\n")
    model(*PACK, "--rows", "right.csv")
    assert {name: each.mean for name, each in manifest(tmp_path).statistics.items()} == {"x": 50, "y": 100}
    assert "test row 2 expects `y` to be 5.0, and its model gives 4" in model(*PACK, "--rows", "wrong.csv")
    assert manifest(tmp_path).version == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("promote", "m", "--canary", "50"), "a share between 0 and 1"),
        (("pack", "m.onnx"), "cannot be a model's name"),
        (("pack", "m", "m.onnx"), "Give --inputs and --outputs"),
        ((*PACK, "-o", "m.onnx"), "exists, and is not a bundle"),
        ((*PACK, "--key", "m.onnx"), "not an Ed25519 private key"),
        ((*PACK, "--rows", "rows.csv"), "no values for the input `x`"),
        ((*PACK, "--rows", "absent.csv"), "cannot be read"),
        (("pack", "m", "m.onnx", "--inputs", "x y", "--outputs", "y"), "not valid"),
        (("pack", "m", "picky.onnx", *PACK[3:], "--rows", "large.csv"), "the model failed"),
    ],
)
def test_mistakes(model, tmp_path, arguments, words):
    (tmp_path / "rows.csv").write_text("y\n1\n")
    (tmp_path / "large.csv").write_text("x\n99\n")
    (tmp_path / "picky.onnx").write_bytes(failing_from_10())
    assert words in model(*arguments)
    assert not (tmp_path / "m.bundle").exists()


def test_a_bundle_that_is_signed_anew_gets_a_higher_version(model, tmp_path):
    model(*PACK, "--version", "7", "-o", "theirs.bundle")
    model("pack", "m", "theirs.bundle")
    assert manifest(tmp_path).version == 8


def test_rows_with_gaps_count_in_the_statistics_and_are_no_test_rows(model, tmp_path):
    (tmp_path / "gaps.csv").write_text("x,y\n,0\n1,2\n,\n2,\n3,6\n")
    model(*PACK, "--rows", "gaps.csv")
    found = manifest(tmp_path)
    assert ([test.outputs["y"] for test in found.tests], found.statistics["x"].count) == ([2, 6], 4)


def test_a_choice_of_outputs_is_shown_as_an_option(model, tmp_path):
    (tmp_path / "m.onnx").write_bytes(support.with_a_second_output("Neg"))
    assert "--outputs 'y=Y[1]'" in model(*PACK)
    assert "wrote" in model(*PACK[:-1], "y=Y[1]")

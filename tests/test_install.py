"""The product as users get it: installed away from the checkout, into an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.examples.catalog import example_folder
from models import pump_wear

PROJECT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, PROJECT)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(PROJECT, folder, ignore=shutil.ignore_patterns(".git", ".venv", "dist", ".*_cache", "__pycache__"))
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.timeout(900)
def test_an_installed_gateway_runs_the_demo(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs, source = tmp_path / "venv" / "bin", tmp_path / "source"
    any_ports = os.environ | {"GATEWAY_MQTT__PORT": "0", "GATEWAY_HTTP__PORT": "0"}
    for package in (as_wheel, as_git_url):
        run(programs / "pip", "install", "--no-compile", "-c", PROJECT / "requirements.txt", package(source))
        shutil.rmtree(source)
        shown = run(programs / "gateway", "demo", "--seconds", "2", cwd=tmp_path, env=any_ports)
        assert "healthy" in shown
        assert "63 events were decided" in shown
        run(programs / "pip", "uninstall", "--yes", "edge-gateway")


def test_the_recipe_rebuilds_the_shipped_model(tmp_path):
    import onnxruntime

    assert pump_wear.build(tmp_path / "wear.onnx") > 0.95
    features, _ = pump_wear.simulated_features(seed=3)
    rebuilt, shipped = (
        onnxruntime.InferenceSession(folder / "wear.onnx").run(["probabilities"], {"X": features})[0]
        for folder in (tmp_path, example_folder("pump"))
    )
    assert rebuilt == pytest.approx(shipped, abs=0.02)

import json

import pytest

from gateway.cli.main import main
from tests.training.support import Result


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `gateway` in this process and in a folder of its own, so that scikit-learn is imported only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gateway.cli.model_training._give_way", lambda: None)
    monkeypatch.setattr("gateway.cli.batch.prepare_process", lambda: None)
    monkeypatch.setattr("gateway.training.commands.prepare_process", lambda: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["gateway", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Result(exit_.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def model(command):
    """`gateway model … --json`, which must succeed."""

    def run(*arguments):
        result = command("model", *arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out.splitlines()[-1])

    return run

"""What commands do and say on the package's site, here in a temporary folder, and with this user as the service's."""

import os
import pwd

import pytest
from typer.testing import CliRunner

from gateway.backups.making import back_up
from gateway.cli.main import app
from gateway.cli.table import run_load
from gateway.config import packaged
from gateway.config.load import load_settings
from gateway.doctor import folder as folder_checks
from gateway.errors import ConfigError
from gateway.store.database import claim, writing


@pytest.fixture
def config(tmp_path, monkeypatch):
    (folder := tmp_path / "etc").mkdir()
    monkeypatch.setattr(packaged, "CONFIG_FILE", folder / "gateway.toml")
    monkeypatch.setattr(packaged, "DATA_DIR", tmp_path / "lib")
    monkeypatch.setattr(packaged, "USER", pwd.getpwuid(os.geteuid()).pw_name)
    monkeypatch.setattr("gateway.cli.backup._give_way", lambda: None)  # it would slow all later tests
    packaged.CONFIG_FILE.write_text("# names no data_dir\n")
    return packaged.CONFIG_FILE


def test_a_restore_goes_where_the_service_will_look_and_says_what_is_next(config, tmp_path):
    settings = load_settings(config)
    with claim(settings.data_dir), writing(settings.database):
        pass
    back_up(settings, tmp_path / "backup.zip", force=False)
    config.write_text("# as installed\n")
    restore = ["restore", str(tmp_path / "backup.zip"), "--replace", "-c", str(config)]
    hint = "--with-config puts that in place"
    assert hint in CliRunner().invoke(app, restore, catch_exceptions=False).output
    said = CliRunner().invoke(app, [*restore, "--with-config"], catch_exceptions=False).output
    assert said.startswith(f"restored {tmp_path / 'lib'}: ")
    assert said.endswith("Next: sudo systemctl start edge-gateway\n")
    assert (hint in said, (config.parent / "data").exists()) == (False, False)


@pytest.mark.parametrize(
    ("kind", "name", "fix"),
    [
        (PermissionError, "box.key", "sudo chmod 640"),
        (FileNotFoundError, "box.key", "Paths are relative"),
        (PermissionError, "/home/pat/box.key", "Copy the file into"),
        (FileNotFoundError, "/tmp/ca.pem", "in a sandbox"),
        (FileNotFoundError, "/etc/ssl/ca.pem", "Paths are relative"),
    ],
)
def test_a_file_that_the_service_cannot_read_gets_its_own_fix(config, kind, name, fix):
    assert fix in packaged.to_read(kind(0, "", str(config.parent / name)))


def test_check_reads_as_the_service_but_not_for_a_draft(config, monkeypatch):
    became = []
    monkeypatch.setattr(packaged, "become_service_user", became.append)
    (draft := config.with_name("draft.toml")).write_text("")
    for file in (draft, config):
        CliRunner().invoke(app, ["check", "-c", str(file)], catch_exceptions=False)
    assert became == [packaged.DATA_DIR]


@pytest.fixture
def as_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_commands_take_the_secrets_that_the_service_gets(config, as_root):
    config.with_name("secrets").write_text("GATEWAY_HTTP__TOKEN=sesame\nGATEWAY_HTTP__PORT=1\nLD_PRELOAD=x\n")
    (draft := config.with_name("draft.toml")).write_text("")
    assert load_settings(draft).http.token is None
    os.environ["GATEWAY_HTTP__PORT"] = "2"
    http = load_settings(config).http
    assert (http.token.get_secret_value(), http.port, os.environ.get("LD_PRELOAD") == "x") == ("sesame", 2, False)


def test_the_service_does_not_read_its_secrets_again(config, as_root, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 999)
    config.with_name("secrets").write_text("GATEWAY_HTTP__TOKEN=sesame\n")
    assert load_settings(config).http.token is None


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (" a b#c=$d \r", "a b#c=$d"),
        ('a\'b"c"', 'a\'b"c"'),
        ("' a\\b\nc'", " a\\b\nc"),
        (r'"a\"b\$c\d" ', r'a"b$c\d'),
        ("a\\\\b\\c\\\nd", "a\\bcd"),
        ("first\nAWS_X=last\n#AWS_X=no", "last"),
        ("", ""),
    ],
)
def test_secrets_are_read_as_systemd_reads_them(config, as_root, written, value):
    config.with_name("secrets").write_text(f"# it's a comment\nAWS_X={written}\nAWS_Y=y")
    packaged.take_secrets(config)
    assert (os.environ["AWS_X"], os.environ["AWS_Y"]) == (value, "y")


def test_the_service_user_does_not_keep_roots_home(config, as_root, monkeypatch):
    for call in ("initgroups", "setgid", "setuid"):
        monkeypatch.setattr(os, call, lambda *_: None)
    os.environ["HOME"] = "/closed"
    packaged.become_service_user(packaged.DATA_DIR)
    assert os.environ["HOME"] == pwd.getpwnam(packaged.USER).pw_dir


@pytest.mark.parametrize(("path", "is_hidden"), [("../plant.password", True), ("plant.password", False)])
def test_check_and_doctor_name_a_file_that_the_sandbox_hides(config, tmp_path, monkeypatch, path, is_hidden):
    monkeypatch.setattr(packaged, "become_service_user", lambda _: None)
    monkeypatch.setattr(packaged, "HIDDEN_FOLDERS", (tmp_path,))
    (config.parent / path).write_text("sesame")
    config.write_text(
        f'sources.plant = {{ kind = "mqtt", url = "mqtt://127.0.0.1", username = "u", password_file = "{path}" }}'
    )
    said = CliRunner().invoke(app, ["check", "-c", str(config)], catch_exceptions=False)
    assert (said.exit_code, "sandbox hides" in said.output) == (0, is_hidden)
    findings = [each for check in folder_checks.checks(load_settings(config)) for each in check.run()]
    assert [each.state for each in findings if each.subject == "sandbox"] == ["warning"] * is_hidden


def test_a_load_says_why_root_cannot_read_the_file(config, tmp_path, monkeypatch):
    config.write_text('tables.t.columns = "k TEXT PRIMARY KEY"')
    (file := tmp_path / "t.csv").write_text("k\na\n")
    monkeypatch.setattr(packaged, "become_service_user", lambda _: monkeypatch.setattr(os, "access", lambda *_: False))
    with pytest.raises(ConfigError, match=r"(?s)stopped, so this runs as .*systemctl start"):
        run_load(load_settings(config), "t", file, as_json=False)

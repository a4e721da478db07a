"""The installed gateway at work inside its unit. Each step says what it saw."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from hil.failure import require
from hil.firmware.boards import Board
from hil.firmware.vibration import Signal
from hil.harness import COMMAND, Gateway, wait_until
from hil.package.container import SCRATCH, UNIT, Container
from hil.package.site import BROKER, CONFIG, MQTT_PORT, PORT, TALLY, Site
from hil.programs import tethered

_MOST_EXPOSURE = 2.5
_WATCHDOG_SECONDS = 4
_DROP_IN = f"/run/systemd/system/{UNIT}.d/rig.conf"
_SECRETS = "/etc/edge-gateway/secrets"
_PATIENCE_SECONDS = 90


def inspect_sandbox(box: Container) -> str:
    complaints = box.run(f"systemd-analyze verify --man=no {UNIT}")
    require(not complaints, f"systemd finds fault with the unit: {complaints}")
    found = re.search(r"exposure level .*: ([\d.]+)", box.run(f"systemd-analyze security {UNIT}"))
    require(found and float(found[1]) <= _MOST_EXPOSURE, f"the exposure is {found and found[1]}")
    pid = box.unit("MainPID")
    process = box.run(f"cat /proc/{pid}/status")
    for fact in (r"Uid:\t[1-9]", r"CapEff:\t0+\n", r"NoNewPrivs:\t1", r"Seccomp:\t2"):
        require(re.search(fact, process), f"the process lacks `{fact}`")
    status, said = box.attempt(f"nsenter --target={pid} --mount touch {CONFIG}")
    require(status and "Read-only" in said, "the service could write its configuration")
    assert found
    return f"exposure {found[1]}"


def reload(site: Site) -> str:
    box, pid = site.box, site.box.unit("MainPID")
    site.add_pipelines()
    box.run(f"systemctl reload {UNIT}")
    site.require_score(version=1)
    require(box.unit("MainPID") == pid, "the reload was a restart")
    return "new pipelines decide, in the same process"


def refuse_bad_configuration(site: Site) -> str:
    box, file = site.box, site.box.path(CONFIG)
    good, misspelled = file.read_text(), file.read_text().replace("[drains.", "[drain.")
    file.write_text(misspelled)
    require(box.attempt(f"systemctl reload {UNIT}")[0], "the reload succeeded")
    site.require_score(version=1)
    for text, advice in ((misspelled, "Did you mean `drains`?"), (good.replace(str(MQTT_PORT), "1883"), "mqtt.port")):
        file.write_text(text)
        require(box.attempt(f"systemctl restart {UNIT}")[0], "the start succeeded")
        # Between two tries it would be `activating`.
        require((state := box.unit("ActiveState")) == "failed", f"the service is {state}")
        require(advice in (status := box.unit("StatusText")), f"its status is `{status}`")
    file.write_text(good)
    box.run(f"systemctl start {UNIT}")
    return "a reload keeps the old one; a start fails once, with the remedy in its status"


def read_secrets(site: Site) -> str:
    box, token = site.box, "a-token#of-the-rig"
    box.path(f"{SCRATCH}/secrets").write_text(f'# a comment\nGATEWAY_HTTP__TOKEN="{token}"\n')
    box.run(f"install -m 600 {SCRATCH}/secrets {_SECRETS} && systemctl restart {UNIT}")
    for command in ("gateway status", f'GATEWAY_TOKEN="{token}" gateway status', f"systemctl reload {UNIT}"):
        box.run(command)
    box.run(f"rm {_SECRETS}")
    require(box.attempt("gateway status")[0], "the service does not use the token that is in `secrets`")
    box.run(f"systemctl restart {UNIT}")
    return "the service and root's commands read the same variables"


def update_model(site: Site, folder: Path) -> str:
    """From outside the box, with a token and a signed bundle."""
    (made,) = site.box.records("gateway token create fleet --role admin --json")
    (bundle := folder / "m.bundle").write_bytes(site.bundle(2))
    command = [*site.box.on_its_network, *COMMAND, "model", "push", str(bundle), "--to", "http://127.0.0.1:8080"]
    environment = os.environ | {"GATEWAY_TOKEN": made["token"]}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"the push failed: {done.stdout}{done.stderr}")
    site.require_score(version=2)
    return "version 2 scores"


def replicate(site: Site, folder: Path) -> str:
    box, peer = site.box, Gateway(folder / "peer", TALLY)
    peer.command = tethered([*box.on_its_network, *COMMAND])
    box.run(f"cd {SCRATCH} && gateway peer create box 127.0.0.1:7422 && gateway peer invite other 127.0.0.1:7423")
    with peer:
        joined = peer.cli("peer", "join", box.path(f"{SCRATCH}/other.invitation"))
        require(joined.returncode == 0, f"the peer could not join: {joined.stderr}")
        site.publish(100)
        tally = "SELECT events FROM tally"
        wait_until(lambda: peer.stored(tally) == [(site.sent,)], "the peer to have the tally", _PATIENCE_SECONDS)
    return f"a peer has the tally of {site.sent}"


def stop_a_motor(site: Site, board: Board, signals: Mapping[str, Signal]) -> str:
    box = site.box
    board.stimulate("healthy", signals["healthy"])
    site.add_motor()
    # As udev leaves a real port.
    box.run(f"chown root:dialout {PORT} && chmod 660 {PORT} && systemctl restart {UNIT}")
    wait_until(lambda: site.value("SELECT count(*) FROM health"), "the board's readings", _PATIENCE_SECONDS)
    box.run(f"""mosquitto_pub {BROKER} -q 1 -t operator/motor -m '{{"command": "start"}}'""")
    wait_until(lambda: board.level.high, "the motor to start", _PATIENCE_SECONDS)
    board.stimulate("bearing-fault", signals["bearing-fault"])
    wait_until(lambda: not board.level.high, "the motor to stop", _PATIENCE_SECONDS)
    require(site.value("SELECT count(*) FROM alarms WHERE name = 'bearing'"), "the motor stopped with no alarm")
    box.run(f"chmod 600 {PORT}")
    said = box.attempt("gateway doctor 2>&1 | grep 'port sources.motor'")[1]
    require(said.startswith("problem") and "edge-gateway" in said, f"of a port that is root's, the doctor says: {said}")
    box.run(f"chmod 660 {PORT}")
    return "the emulated firmware's vibration was scored, and its motor stopped"


def restart_when_stuck(site: Site) -> str:
    box = site.box
    require(box.unit("WatchdogUSec") == "1min", "the unit has no watchdog")
    box.path(f"{SCRATCH}/rig.conf").write_text(f"[Service]\nWatchdogSec={_WATCHDOG_SECONDS}\n")
    box.run(f"install -D -m 644 {SCRATCH}/rig.conf {_DROP_IN} && systemctl daemon-reload && systemctl restart {UNIT}")
    pid = box.unit("MainPID")
    time.sleep(1.5 * _WATCHDOG_SECONDS)
    require(box.unit("MainPID") == pid, "a healthy gateway was restarted")
    # In the second, the thread that feeds the watchdog is alive and well.
    for fault in (f"kill -STOP {pid}", f"mosquitto_pub {BROKER} -t jam -m '{{}}'"):
        restarts = int(box.unit("NRestarts"))
        box.run(fault)
        _wait_for_restart(box, restarts)
        site.require_score(version=2)
    site.require_all_kept()
    timeouts = box.run(f"journalctl --unit={UNIT} --output=cat | grep -c 'Watchdog timeout'")
    require(timeouts == "2", f"the watchdog acted {timeouts} times")
    box.run(f"rm -r $(dirname {_DROP_IN}) && systemctl daemon-reload && systemctl stop {UNIT}")
    require((result := box.unit("Result")) == "success", f"the stop ended in {result}")
    box.run(f"systemctl start {UNIT}")
    return "a frozen process and a stuck engine were each restarted, with nothing lost"


def _wait_for_restart(box: Container, restarts: int) -> None:
    def is_back() -> bool:
        return int(box.unit("NRestarts")) > restarts and box.unit("ActiveState") == "active"

    wait_until(is_back, "the watchdog", _PATIENCE_SECONDS, pause=0.3)


def read_journal(site: Site) -> str:
    box = site.box
    entries = box.records(f"journalctl --unit={UNIT} --output=json --all")
    said = {(each["PRIORITY"], each.get("GATEWAY_PART"), each["MESSAGE"]) for each in entries}
    require(("6", "daemon", "stopped") in said, "no entry tells of a clean stop")
    require(any(level == "3" and "unknown key" in text for level, _, text in said), "no error names the bad key")
    require(not any("Traceback" in text for *_, text in said), "there is a traceback")
    wait_until(lambda: "Deciding" in box.unit("StatusText"), "the status line", pause=0.3)
    return f"{len(entries)} entries, with fields; the status is `{box.unit('StatusText')}`"


def count_calls_out(box: Container) -> str:
    """The container has no route out and no name server, so the kernel has counted every try."""
    lines = [line.split() for line in box.run("cat /proc/net/snmp").splitlines()]
    counts = {
        f"{names[0]}{name}": value
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    counts |= dict(line.split() for line in box.run("cat /proc/net/snmp6 2>/dev/null || true").splitlines())
    kinds = ("Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:OutDatagrams", "Udp6OutDatagrams")
    require(not (tries := {kind: counts[kind] for kind in kinds if counts.get(kind, "0") != "0"}), f"it tried: {tries}")
    return "no packet was meant for another machine or a name server"

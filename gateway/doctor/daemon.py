"""Whether the gateway runs, and what it says of itself."""

from dataclasses import dataclass
from typing import Any

from gateway.cli.client import NotRunning, Unreachable, call, running_daemon
from gateway.config.packaged import UNIT
from gateway.config.settings import Settings
from gateway.daemon.contact import Contact
from gateway.doctor import advice
from gateway.doctor.finding import Finding, Topic
from gateway.doctor.waiting import begin
from gateway.errors import GatewayError

SECONDS_TO_ANSWER = 3
_TOPIC = Topic("gateway", "process")


@dataclass(frozen=True)
class Daemon:
    finding: Finding
    # False only if it is known not to.
    may_run: bool = True
    contact: Contact | None = None
    status: dict[str, Any] | None = None

    def said_of(self, section: str, name: str) -> dict[str, Any] | None:
        return self.status[section].get(name) if self.status else None


def ask_daemon(settings: Settings) -> Daemon:
    contact: Contact | None = None

    def ask() -> Any:
        nonlocal contact
        contact = running_daemon(settings)
        return next(call(settings, "/v1/status"), None)

    try:
        status = begin(ask).result(SECONDS_TO_ANSWER)
    except NotRunning:
        return Daemon(_stopped(settings), may_run=False)
    except (TimeoutError, Unreachable):
        status = None
    except GatewayError as error:
        cause = str(error).partition("\n")[0]
        if contact:
            fix = "Set GATEWAY_TOKEN to a valid token, or run this as the gateway's user."
            return Daemon(_TOPIC.warning(f"it runs, but does not tell its status: {cause}", fix), contact=contact)
        fix = "Run this as the gateway's user, or see to data_dir as below."
        return Daemon(_TOPIC.warning(f"whether it runs is not known: {cause}", fix))
    if not (isinstance(status, dict) and "stalled" in status):
        who = f"process {contact.pid}" if contact and contact.pid else "it"
        fix = f"Run this again. If it stays so, see {advice.its_log(settings)}, and {advice.restart(settings)}."
        return Daemon(_TOPIC.problem(f"{who} gave no answer within {SECONDS_TO_ANSWER} s", fix), contact=contact)
    finding = _TOPIC.ok(f"version {status['version']} runs as process {status['pid']}")
    if status["stalled"]:
        fix = f"See to the disk as below, and see {advice.its_log(settings)}. It goes on by itself."
        finding = _TOPIC.problem(f"it runs, but acknowledges nothing: {status['stalled']}", fix)
    return Daemon(finding, contact=contact, status=status)


def _stopped(settings: Settings) -> Finding:
    fix = f"Start it with `{advice.command(settings, 'run')}`."
    if advice.is_packaged(settings):
        fix = f"Start it with `sudo systemctl start {UNIT}`. {advice.its_log(settings)} says why it stopped."
    return _TOPIC.warning("it is not running", fix)

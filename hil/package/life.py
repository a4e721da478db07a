"""Installing, upgrading, removing and purging. Each step says what it saw."""

import gzip

from hil.drains.upstreams import Folder
from hil.failure import require
from hil.package.container import UNIT, Container
from hil.package.site import CONFIG, LAKE, MQTT_PORT, Site

_DATA = "/var/lib/edge-gateway"
# The package leaves parts of its libraries out, and most of the gateway is imported only when it is needed.
_IMPORT_ALL = """
import importlib, pkgutil, gateway, skl2onnx, sklearn.ensemble, pyarrow.csv, pyarrow.parquet
for module in pkgutil.walk_packages(gateway.__path__, 'gateway.'):
    if not module.name.endswith('__main__'):
        importlib.import_module(module.name)
"""


def install(box: Container, package: str) -> str:
    said = box.run(f"apt-get install --yes --quiet --no-install-recommends /built/{package}")
    require(f"MQTT is on port {MQTT_PORT}" in said, f"it said nothing of Mosquitto's port:\n{said}")
    box.run(f"systemctl is-enabled {UNIT} && systemctl is-active {UNIT} && systemctl is-active mosquitto")
    require(f"mqtt://127.0.0.1:{MQTT_PORT}" in (status := box.unit("StatusText")), f"its status is `{status}`")
    box.run(f'/usr/lib/edge-gateway/bin/python -c "{_IMPORT_ALL}"')
    status_of_others, said = box.attempt("setpriv --reuid=nobody --regid=nogroup --clear-groups gateway status")
    require(status_of_others == 2 and "sudo" in said, f"another user's `gateway status` says: {said}")
    return f"ready beside Mosquitto, on port {MQTT_PORT}"


def read_documents(box: Container) -> str:
    def unzipped(path: str) -> str:
        return gzip.decompress(box.path(path).read_bytes()).decode()

    require("gateway model push" in unzipped("/usr/share/man/man1/gateway.1.gz"), "the man page lacks a command")
    licences = unzipped("/usr/share/doc/edge-gateway/third-party-licences.txt.gz").lower()
    libraries = box.path("/usr/lib/edge-gateway").glob("lib/*/site-packages/*.dist-info")
    names = ["uplot", *(library.name.partition("-")[0].lower() for library in libraries)]
    headings = "".join(line for line in licences.splitlines() if line.startswith("==> "))
    require(not (lacking := [name for name in names if name not in headings]), f"there is no licence of {lacking}")
    offered = box.run(
        ". /usr/share/bash-completion/completions/gateway; COMP_WORDS=(gateway model pu); COMP_CWORD=2;"
        " _gateway_completion gateway; echo ${COMPREPLY[*]}"
    )
    require(offered == "push", f"`gateway model pu` is completed with `{offered}`")
    return f"a man page, completion, and the licences of {len(names)} libraries"


def upgrade(site: Site, package: str) -> str:
    box = site.box
    site.publish(500)
    (before,) = box.records("gateway status --json")
    require(not box.path(LAKE).exists(), "the rows were drained before the upgrade")
    config, token = box.path(CONFIG).read_bytes(), box.path(f"{_DATA}/token").read_bytes()
    box.run(f"apt-get install --yes --quiet --no-install-recommends /built/{package}")
    require(int(box.unit("MainPID")) not in (0, before["pid"]), "the new release is not running")
    require(box.path(CONFIG).read_bytes() == config, "the configuration has changed")
    require(box.path(f"{_DATA}/token").read_bytes() == token, "the token has changed")
    site.require_score(version=2)
    site.require_all_kept()
    box.run(f"install -d -o edge-gateway $(dirname {LAKE}) && gateway drain flush")
    drained = Folder(box.path(LAKE)).query("SELECT count(*), count(DISTINCT serial) FROM {}", "scores")[1]
    require(drained == [(site.sent, site.sent)], f"of {site.sent} rows, the lake has {drained}")
    return f"the edited configuration and the pushed model are kept, and {site.sent} undrained rows arrived once"


def remove(site: Site) -> str:
    box = site.box
    # With the service stopped, root's commands work on the files themselves.
    box.run(
        f"systemctl stop {UNIT}; printf 'name,events\\nspare,0\\n' > /run/t.csv; gateway table load tally /run/t.csv"
    )
    require(not (strays := box.run(f"find {_DATA} ! -user edge-gateway")), f"root has left files of its own: {strays}")
    box.run(f"systemctl start {UNIT} && apt-get remove --yes --quiet edge-gateway")
    require(box.unit("ActiveState") == "inactive", "the service is still there")
    require(not box.path("/usr/lib/edge-gateway").exists(), "files are left in /usr/lib/edge-gateway")
    require(box.path(CONFIG).exists(), "the configuration is gone")
    count = f"import sqlite3; print(*sqlite3.connect('{_DATA}/gateway.db').execute('SELECT count(*) FROM scores'))"
    require(box.run(f'python3 -c "{count}"') == f"({site.sent},)", "the data is not whole")
    return "the configuration and the data are kept"


def purge(box: Container) -> str:
    box.run("apt-get purge --yes --quiet edge-gateway")
    left = box.run("find /etc /usr /var/lib -name '*edge-gateway*'")
    require(not left, f"these are left: {left}")
    require(box.path(LAKE).exists(), "what was drained is gone")
    return "nothing is left but what was drained"

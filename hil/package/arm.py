"""The arm64 package, run by an emulated processor."""

from pathlib import Path

from hil.failure import require
from hil.harness import Gateway
from hil.package.trees import unpack_tree
from hil.programs import find, run, tethered

# onnxruntime reads it, and crashes on that of an x86 machine.
_CPUINFO = """\
processor	: {number}
BogoMIPS	: 108.00
Features	: fp asimd evtstrm crc32 cpuid
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x0
CPU part	: 0xd08
CPU revision	: 3

"""
_READING = {"pump": "pump-1", "vibration": 2.8, "temperature": 58, "current": 12, "flow": 38}
_SECONDS_TO_START = 300


def check_arm(package: Path, distribution: str, folder: Path) -> str:
    root = folder / "arm64"
    unpack_tree(root, distribution, "arm64", ["python3", "libstdc++6"])
    run("dpkg-deb", "--extract", package, root)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")  # from Debian 13, a package's script makes it
    (root / "proc").mkdir(exist_ok=True)
    processors = Path("/proc/cpuinfo").read_text().count("processor\t")
    (root / "proc" / "cpuinfo").write_text("".join(_CPUINFO.format(number=each) for each in range(processors)))
    python = root / "usr/lib/edge-gateway/bin/python"
    native, emulated = (Gateway.from_example(folder / name, "pump") for name in ("native", "emulated"))
    emulated.command = tethered([find("qemu-aarch64"), "-cpu", "cortex-a72", "-L", root, python, "-Pm", "gateway"])
    expected, risk = _risk(native), _risk(emulated)
    require(0.1 < risk < 0.9 and abs(risk - expected) < 1e-5, f"arm64 scores {risk}, and this machine {expected}")
    return f"it scores {risk:.5f}, as this machine does"


def _risk(gateway: Gateway) -> float:
    try:
        status, answer = gateway.start(_SECONDS_TO_START).post("readings", _READING)
    finally:
        gateway.kill()
    require(status == 200, f"the reading was answered {status}: {answer}")
    return float(answer["health"][0]["risk"])

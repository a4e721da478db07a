"""The Python environment inside the package."""

import shutil
import subprocess
import sys
from pathlib import Path

from targets import PROCESSORS, Distribution

_PINS = Path(__file__).with_name("requirements.txt")
# What nothing on a box imports.
_LEFT_OUT = (
    *("bin", ".lock", "*.dist-info/RECORD", "**/__pycache__", "**/tests"),
    *(f"**/*.{ending}" for ending in ("a", "c", "cc", "cpp", "h", "hpp", "pxd", "pxi", "pyi", "pyx")),
    *(
        "joblib/test",
        "onnx/backend/test",
        "onnx/test",
        "onnxruntime/capi/libonnxruntime.so*",
        "onnxruntime/transformers",
    ),
    *("pyarrow/include", "pyarrow/src", "pyarrow/*flight*"),
)


def make_environment(folder: Path, distribution: Distribution, architecture: str) -> Path:
    """Gives the folder for packages. Of the system's own, it sees only systemd's, so no other version can intrude."""
    packages = folder / "lib" / f"python{distribution.python}" / "site-packages"
    platform = f"{PROCESSORS[architecture]}-manylinux_{distribution.glibc.replace('.', '_')}"
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    command += ["--python-version", distribution.python, "--python-platform", platform, "--link-mode", "copy"]
    command += ["--only-binary", ":all:", "--require-hashes", "--no-deps", "-r", str(_PINS), "--target", str(packages)]
    subprocess.run(command, check=True)
    for pattern in _LEFT_OUT:
        for path in list(packages.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python").symlink_to(f"../../../bin/python{distribution.python}")
    (packages / "systemd").symlink_to("../../../../python3/dist-packages/systemd")
    return packages

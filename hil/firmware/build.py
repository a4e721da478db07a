"""Compiling firmware, and the programs that run it."""

from pathlib import Path

from hil.failure import require
from hil.programs import run

LIBRARY = Path(__file__).parents[2] / "firmware-bridge" / "src"
UNO_EXAMPLE = LIBRARY.parent / "examples" / "MotorMonitor" / "MotorMonitor.ino"
CORTEX_EXAMPLE = LIBRARY.parent / "examples" / "cortex-m3" / "main.c"

_ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")
_ARDUINO_CORE = _ARDUINO / "cores" / "arduino"
_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# As in the Arduino core's platform.txt. Debian's build of the core does not compile without DECIMAL_DIG.
_UNO_FLAGS = [
    *["-mmcu=atmega328p", "-Os", "-flto", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"],
    *["-DF_CPU=16000000L", "-DARDUINO=10819", "-DARDUINO_AVR_UNO", "-DARDUINO_ARCH_AVR"],
    *["-DDECIMAL_DIG=__DECIMAL_DIG__", f"-I{_ARDUINO_CORE}", f"-I{_ARDUINO}/variants/standard", f"-I{LIBRARY}"],
]
_CPP_FLAGS = ["-std=gnu++11", "-fpermissive", "-fno-exceptions", "-fno-threadsafe-statics"]


def for_uno(sketch: Path, folder: Path) -> Path:
    """With the Arduino core as an archive, so that the sketch pays only for what it uses."""
    require(_ARDUINO_CORE.is_dir(), "there is no Arduino core; on Debian, install arduino-core-avr")
    core, own, firmware = folder / "core", folder / sketch.stem, folder / f"{sketch.stem}.elf"
    if not core.exists():
        _compile_for_uno(_ARDUINO_CORE, core, [])
        run("avr-gcc-ar", "rcs", core / "core.a", *sorted(core.glob("*.o")))
    _compile_for_uno(LIBRARY, own, _WARNINGS)
    as_a_sketch = ["-x", "c++", "-include", "Arduino.h", *_CPP_FLAGS, *_WARNINGS]
    run("avr-gcc", *_UNO_FLAGS, *as_a_sketch, "-c", sketch, "-o", own / "sketch.o")
    run("avr-gcc", *_UNO_FLAGS, *sorted(own.glob("*.o")), core / "core.a", "-lm", "-o", firmware)
    return firmware


def library_for_uno(folder: Path) -> list[Path]:
    """As machine code with every function, since link-time optimisation blends it into the sketch."""
    _compile_for_uno(LIBRARY, folder, ["-fno-lto"])
    return sorted(folder.glob("*.o"))


def _compile_for_uno(sources: Path, folder: Path, more_flags: list[str]) -> None:
    folder.mkdir(parents=True)
    for pattern, flags in (("*.c", ["-std=gnu11"]), ("*.cpp", _CPP_FLAGS)):
        if files := sorted(sources.glob(pattern)):
            run("avr-gcc", *_UNO_FLAGS, *flags, *more_flags, "-c", *files, folder=folder)


def for_cortex_m3(main: Path, folder: Path) -> Path:
    board, firmware = CORTEX_EXAMPLE.parent, folder / f"{main.stem}-cortex-m3.elf"
    flags = ["-mcpu=cortex-m3", "-mthumb", "-std=c99", "-Os", "-nostartfiles", "--specs=nano.specs", *_WARNINGS]
    sources = [main, board / "board.c", *sorted(LIBRARY.glob("*.c"))]
    run("arm-none-eabi-gcc", *flags, f"-I{LIBRARY}", f"-I{board}", f"-T{board}/lm3s6965.ld", *sources, "-o", firmware)
    return firmware


def for_host(main: Path, folder: Path, *more: Path) -> Path:
    headers = f"-I{LIBRARY}", f"-I{CORTEX_EXAMPLE.parent}"
    run("cc", "-O2", *_WARNINGS, *headers, main, *more, *sorted(LIBRARY.glob("*.c")), "-o", folder / main.stem)
    return folder / main.stem


def uno_runner(folder: Path) -> Path:
    require(Path("/usr/include/simavr").is_dir(), "there is no simavr; on Debian, install libsimavr-dev and libelf-dev")
    runner = folder / "uno_runner"
    if not runner.exists():
        run("cc", "-O2", "-Wall", Path(__file__).with_name("uno_runner.c"), "-lsimavr", "-lelf", "-o", runner)
    return runner

"""How much of an Arduino Uno the library and the example take."""

from pathlib import Path

from hil.firmware import build
from hil.firmware.junit import Outcome
from hil.programs import run

FLASH_BYTES, RAM_BYTES = 32_256, 2_048  # the bootloader has the rest of the flash
LEAST_SPARE_FLASH, LEAST_SPARE_RAM = FLASH_BYTES // 2, RAM_BYTES // 4


def check_footprint(example: Path, stack_bytes: int, folder: Path) -> Outcome:
    flash, variables = _flash_and_ram([example])
    library_flash, library_variables = _flash_and_ram(build.library_for_uno(folder / "library"))
    symbols = [line.split() for line in run("avr-nm", "--print-size", "--size-sort", example).splitlines()]
    sizes = {name: int(size, 16) for _, size, _, name in symbols}
    spare_flash, spare_ram = FLASH_BYTES - flash, RAM_BYTES - variables - stack_bytes
    figures = (
        f"the whole library takes {library_flash:,} bytes of flash, and {library_variables + sizes['bridge']} of RAM"
        f" besides the example's {sizes['ring'] + sizes['tx'] + sizes['rx']} for buffers; the example takes {flash:,}"
        f" of flash, and {variables:,} of RAM plus {stack_bytes} of stack, which leaves {spare_flash:,} and {spare_ram}"
    )
    if spare_flash >= LEAST_SPARE_FLASH and spare_ram >= LEAST_SPARE_RAM:
        return Outcome("uno", "footprint", "passed", figures)
    return Outcome(
        "uno", "footprint", "failure", f"{figures}; {LEAST_SPARE_FLASH:,} and {LEAST_SPARE_RAM} should be left"
    )


def _flash_and_ram(files: list[Path]) -> tuple[int, int]:
    code, initialised, zeroed = map(int, run("avr-size", "--totals", *files).splitlines()[-1].split()[:3])
    return code + initialised, initialised + zeroed

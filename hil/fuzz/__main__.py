"""Fuzzes one parser with atheris. An input that crashes it, hangs it or breaks an invariant is kept."""

import argparse
import hashlib
import sys
from pathlib import Path

from hil.fuzz import targets

SECONDS_PER_INPUT = 10
LARGEST_INPUT = 4_096
MOST_MEGABYTES = 1_024


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hil.fuzz", description=__doc__)
    parser.add_argument("target", choices=targets.names())
    parser.add_argument("--seconds", type=int, default=600, help="how long to run (default: 600)")
    parser.add_argument("--seed", type=int, default=1, help="for the mutations (default: 1)")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for the corpus and the crashes")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one kept input, without atheris")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if options.replay is None:
        _fuzz(options.target, options.folder / options.target, options.seconds, options.seed)
    elif options.replay.is_file():
        targets.load(options.target).run(options.replay.read_bytes())
        print(f"{options.replay} passes")
    else:
        parser.error(f"there is no file {options.replay}")


def _fuzz(name: str, folder: Path, seconds: int, seed: int) -> None:
    """libFuzzer ends the process itself, with status 0 if it found nothing."""
    try:
        import atheris
    except ImportError:
        sys.exit("atheris is not installed\n  Run `make fuzz`, or `pip install atheris`.")
    with atheris.instrument_imports(include=["gateway"]):
        target = targets.load(name)
    corpus, crashes = folder / "corpus", folder / "crashes"
    corpus.mkdir(parents=True, exist_ok=True)
    crashes.mkdir(exist_ok=True)
    seeds = list(target.seeds())
    for data in seeds:
        (corpus / hashlib.sha1(data).hexdigest()).write_bytes(data)
    flags = {
        "max_total_time": seconds,
        "seed": seed,
        "timeout": SECONDS_PER_INPUT,
        "max_len": max(LARGEST_INPUT, *map(len, seeds)),
        "rss_limit_mb": MOST_MEGABYTES,
        "artifact_prefix": f"{crashes}/",
        "print_final_stats": 1,
    }
    atheris.Setup([sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), str(corpus)], target.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

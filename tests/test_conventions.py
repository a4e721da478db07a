import re
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "gateway"


def test_no_pattern_repeats_a_group_possessively():
    """Python 3.11.2, which Debian 12 has, then ends some matches in the wrong place. `(?>(?:…)*)` is sound."""
    assert [str(file) for file in SOURCE.rglob("*.py") if re.search(r"\)[*+?]\+", file.read_text())] == []

from pathlib import Path

from support.slow import ONE_IN


def test_every_test_that_is_listed_as_slow_exists():
    sources = {path.name: path.read_text() for path in Path(__file__).parents[1].glob("*/test_*.py")}
    assert [name for file, names in ONE_IN.items() for name in names if f"def {name}(" not in sources[file]] == []

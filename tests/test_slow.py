from pathlib import Path

from slow import ONE_IN


def test_every_test_that_is_listed_as_slow_exists():
    sources = {file: Path(__file__).with_name(file).read_text() for file in ONE_IN}
    assert [name for file, names in ONE_IN.items() for name in names if f"def {name}(" not in sources[file]] == []

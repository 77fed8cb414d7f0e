"""Modules that are imported on first use."""

import gc
import sys

import pytest

from cgraph.compiler.imports import imported


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and gives its name."""

    def write(source):
        (tmp_path / "on_first_use.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return "on_first_use"

    yield write
    sys.modules.pop("on_first_use", None)
    gc.enable()


def test_nothing_is_collected_during_an_import(module):
    source = "import gc\nbefore = gc.get_stats()\nlists = [[] for _ in range(50_000)]\nafter = gc.get_stats()"
    thresholds, found = gc.get_threshold(), imported(module(source))
    assert found.before == found.after and gc.get_threshold() == thresholds and gc.isenabled()


def test_a_pause_of_the_collector_that_begins_during_an_import_outlasts_it(module):
    imported(module("import gc\ngc.disable()"))
    assert not gc.isenabled()

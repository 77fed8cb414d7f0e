"""The manual is current, and its examples run."""

import re

import draw_speed
import pytest
import write_operations
from support import EXAMPLES

import cgraph
from cgraph.compiler.ops import OPERATIONS

ROOT = EXAMPLES.parent


def blocks(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def test_the_operations_page_is_current():
    text = write_operations.PAGE.read_text()
    assert text == write_operations.page(), "run: python docs/write_operations.py"
    assert all(f"`{name}`" in text for name in OPERATIONS)


def test_the_chart_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == draw_speed.chart(), "run: python docs/draw_speed.py"


@pytest.mark.parametrize("source", blocks("cgraph"), ids=len)
def test_program_compiles(source):
    assert cgraph.compile_source(source, device="cpu").outputs


@pytest.mark.parametrize("code", blocks("python"), ids=len)
def test_python_runs(code, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(code, {})
    assert capsys.readouterr().out

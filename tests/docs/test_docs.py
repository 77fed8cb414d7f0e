"""The manual is current, its links lead somewhere, and its code runs."""

import doctest
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from unittest import mock

import draw_speed
import numpy as np
import pytest
import safetensors.numpy
import vad
import write_operations
from support import EXAMPLES, command, needs_graphviz, normal, pretrained

import cgraph
from cgraph.cli.main import main
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.pointwise import FORMULAS
from cgraph.grammar.diagnostics import Code

ROOT = EXAMPLES.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```", re.S | re.M)
NEED_A_GPU = ("tune", "doctor")


def test_the_operations_page_is_current():
    text = write_operations.PAGE.read_text()
    assert text == write_operations.page(), "run: python docs/write_operations.py"
    assert all(f"`{name}`" in text for name in OPERATIONS)


def test_the_chart_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == draw_speed.chart(), "run: python docs/draw_speed.py"


def test_every_code_is_listed():
    assert set(re.findall(r"[EW]\d{4}", PAGES["diagnostics.md"].read_text())) == set(Code)


def test_links_lead_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)


@pytest.fixture
def reader(tmp_path, monkeypatch, device):
    """A folder with the examples. Whatever a page adds to the language goes with it."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(OPERATIONS), mock.patch.dict(FORMULAS):
        yield device


@needs_graphviz
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```" in page.read_text()])
def test_the_code_of_a_page_runs(name, reader, capsys):
    names, printed = {"__name__": name}, ""
    for language, file, text in BLOCK.findall(PAGES[name].read_text()):
        match language:
            case "cgraph" if file:
                Path(file).write_text(text)
            case "cgraph":
                assert cgraph.compile_source(text, device="cpu").outputs
            case "python":
                exec(text, names)
                printed = capsys.readouterr().out
            case "output":
                assert_shows(printed, text)
            case "console":
                line, _, shown = text.removeprefix("$ ").partition("\n")
                result = with_its_files(shlex.split(line)[1:])
                assert_shows(result.output, shown)
                assert result.exit_code == shown.startswith("error")
            case "sh":
                for line in filter(None, text.splitlines()):
                    shell(line, reader)
            case _:
                assert language == "text", "a block says what it is"


@needs_graphviz
@pytest.mark.parametrize("name", main.commands)
def test_the_examples_of_a_command_run(name, reader):
    lines = re.findall(r"^ +(cgraph .*)", command(name, "--help").output, re.M)
    assert lines
    for line in lines:
        shell(line, reader)


def assert_shows(printed, shown):
    assert doctest.OutputChecker().check_output(shown.strip(), printed.strip(), doctest.ELLIPSIS), printed


def with_its_files(arguments):
    for file in {*arguments} & FILES.keys():
        FILES[file](file)
    return command(*arguments)


def shell(line, device):
    match shlex.split(line, comments=True):
        case ["cgraph", name, *_] if name in NEED_A_GPU and device == "cpu":
            assert main.commands[name].make_context(name, shlex.split(line, comments=True)[2:])
        case ["cgraph", *arguments]:
            result = with_its_files(arguments)
            assert result.exit_code == 0, result.output
        case ["python", "examples/vad.py"]:
            pytest.importorskip("soundfile")
            pretrained(vad.WEIGHTS)
            with mock.patch.object(sys, "argv", ["vad.py"]):
                runpy.run_path(str(EXAMPLES / "vad.py"), run_name="__main__")
        case ["python", script, *arguments]:  # a benchmark or a cluster
            text = (ROOT / script).read_text()
            assert all(f'"{flag}"' in text for flag in arguments if flag.startswith("--")), line
        case ["pip", "install", target]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.fullmatch(r"\.\[(.*)\]", target)[1].split(",")) <= extras.keys()
        case ["make", target]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M)
        case _:
            pytest.fail(f"the tests cannot run: {line}")


def ocr_weights(path):
    safetensors.numpy.save_file(dict(cgraph.compile(EXAMPLES / "ocr.cgraph", seed=0, device="cpu").weights), path)


def onnx_model(path, graph="(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }"):
    from onnx import parser, save

    save(parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {graph}'), path)


def onnx_detector(path):
    onnx_model(path, "(float[1, T] x, int64 sr) => (float[1, T] y) { s = Cast<to=1>(sr)  y = Div(x, s) }")


# What the manual takes its reader to have.
FILES = {
    "image.npy": lambda path: np.save(path, normal(1, 1, 32, 16)),
    "x.npy": lambda path: np.save(path, normal(2, 4)),
    "ocr.safetensors": ocr_weights,
    "model.onnx": onnx_model,
    "vad.onnx": onnx_detector,
}

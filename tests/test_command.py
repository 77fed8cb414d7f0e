"""The `cgraph` command."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from cgraph.cli.main import main
from cgraph.runtime.caches.disk import DiskCache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.cgraph").write_text("graph one(x: f32[N]) -> (y) { weight w: f32[], init=ones y = x * w }")
    Path("two.cgraph").write_text("graph two(a: f32[N], b: f32[N]) -> (file, rest) { file = a + b rest = a - b }")
    Path("bad.cgraph").write_text("graph bad(x: f32[N]) -> (y) {\n  y = rleu(x)\n}")
    np.save("a.npy", [5.0, 7])
    np.save("b.npy", [1, 2])
    np.savez("both.npz", b=[1, 2], a=[5.0, 7])
    np.savez("w.npz", w=3.0)


def cgraph(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_check_prints_the_type():
    result = cgraph("check one.cgraph")
    assert (result.exit_code, result.stdout) == (0, "one(x: f32[N]) -> (y: f32[N])\n")


def test_run_writes_one_result(device):
    assert cgraph(f"run one.cgraph a.npy --weights w.npz -o y.npy --precision bf16 --device {device}").exit_code == 0
    assert np.load("y.npy").tolist() == [15, 21]


@pytest.mark.parametrize("inputs", ["a.npy b.npy", "b=b.npy a=a.npy", "a.npy b=b.npy", "both.npz"])
def test_run_takes_inputs_in_order_or_by_name(inputs):
    assert cgraph(f"run two.cgraph {inputs} -o out.npz --device cpu").exit_code == 0
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == {"file": [6, 9], "rest": [4, 5]}


def test_run_prints_when_no_output_is_named():
    assert cgraph("run one.cgraph a.npy --device cpu").stdout == "y: f32[2]\n[5. 7.]\n"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("", "f32[N] = x * w0"),
        ("N=3 --stage parsed", "f32[3]"),
        ("--stage cuda", "__global__"),
        ("--stage cudnn", "[]"),
    ],
)
def test_dump(options, text):
    assert text in cgraph(f"dump one.cgraph {options}").stdout


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("check bad.cgraph", 1, "bad.cgraph:2:7"),
        ("check gone.cgraph", 1, "No such file"),
        ("check a.npy", 1, "not a text file"),
        ("run one.cgraph gone.npy", 1, "cannot read `gone.npy`"),
        ("run one.cgraph one.cgraph", 1, "as a .npy or .npz file"),
        ("run one.cgraph", 1, "needs `x`"),
        ("run two.cgraph both.npz -o a.npy", 1, "name a .npz file"),
        ("run one.cgraph a.npy -o gone/y.npy", 1, "cannot write"),
        ("dump one.cgraph N=x", 2, "needs a size"),
    ],
)
def test_failures(line, status, text):
    result = cgraph(line)
    assert result.exit_code == status and text in result.stderr
    assert np.load("a.npy").tolist() == [5, 7]


def test_cache_shows_and_clears():
    DiskCache(Path("kept")).write("kernels", "key", bytes(1 << 20))
    assert "kernels      1 files     1.0 of" in cgraph("cache --cache-dir kept").stdout
    assert "kernels      0 files" in cgraph("cache clear --cache-dir kept").stdout
    assert not list(Path("kept/kernels").iterdir())


def test_tune_needs_every_dimension_and_a_gpu():
    assert "a value for `N`" in cgraph("tune one.cgraph --device cpu").stderr
    assert "needs a GPU" in cgraph("tune one.cgraph N=2 --device cpu").stderr


def test_doctor_names_what_is_missing_and_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    result = cgraph("doctor")
    assert result.exit_code == 1
    assert re.search(r'FAULT CuPy .*pip install "\.\[cuda1[23]\]"', result.stdout)

"""Programs, arrays and paths as people have them give the same result as clean ones."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support import command
from support.onnx_models import parsed

import cgraph

PROGRAM = "graph g(x: f32[N, 3], k: i64[2, 1]) -> (y) { weight w: f32[3, 2] y = matmul(x, w) + k }"
X, K, W, Y = [[1, 2, 3], [4, 5, 6]], [[1], [256]], [[1, 2], [3, 4], [5, 6]], [[23, 29], [305, 320]]


def run(*words):
    result = command(*words)
    assert result.exit_code == 0, result.stderr


CLEAN = '# café’s model\ngraph g(x: f32[2]) -> (y) {\n  y = linear(x, 2, name="tête") # the head\n}\n'
SAVED = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "windows-1252")},
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "non-breaking spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "single quotes": CLEAN.replace('"', "'").encode(),
    "no final newline": CLEAN.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_editors_save_them(form, tmp_path):
    (path := tmp_path / "résumé 模型.cgraph").write_bytes(SAVED[form])
    model, clean = cgraph.compile(path, seed=0, device="cpu"), cgraph.compile_source(CLEAN, seed=0, device="cpu")
    assert model.dump("parsed") == clean.dump("parsed")
    assert np.array_equal(model([1, 2]), clean([1, 2]))


def naming(layer, comment=""):
    return f'# {comment}\ngraph g(x: f32[2]) -> (y) {{ y = linear(x, 2, name="{layer}") }}\n'


WESTERN = {
    "one accent": ("tête", ""),
    "only accents": ("à" * 40, ""),
    "symbols": ("µ", "€ ± ° × ½ … " * 40),
    "a false declaration of Windows-1252": ("tête", "-*- coding: cp1252 -*-"),
    "a false declaration of UTF-8": ("tête", "-*- coding: utf-8 -*-"),
    "an accent after much ASCII": ("tête", "plain words " * 10_000),
}
BEYOND_WESTERN = {
    "two symbols, which also make sense as Windows-1252": ("µ", "σ"),
    "Chinese": ("卷积层", "模型"),
    "emoji": ("🚀", "🔥" * 40),
    "a combining accent": ("e\u0301", ""),
    "zero-width spaces": ("tête", "\u200b" * 40),
    "a rule": ("σ", "─" * 100),
    "mixed scripts": ("aŁσя" * 10, ""),
}
UNICODE = {"utf-8": b"", "utf-16-le": b"\xff\xfe", "utf-16-be": b"\xfe\xff", "utf-8-sig": b""}


@pytest.mark.parametrize("case", WESTERN | BEYOND_WESTERN)
def test_the_name_of_a_weight_is_never_misread(case, tmp_path):
    layer, comment = (WESTERN | BEYOND_WESTERN)[case]
    text, weights = naming(layer, comment), {f"{layer}.weight": np.eye(2), f"{layer}.bias": np.ones(2)}
    files = [mark + text.encode(encoding) for encoding, mark in UNICODE.items()]
    if case in WESTERN:
        files.append(text.encode("cp1252"))
    for data in files:
        (tmp_path / "g.cgraph").write_bytes(data)
        assert cgraph.compile(tmp_path / "g.cgraph", weights=weights, device="cpu")([1, 2]).tolist() == [2, 3]


NOT_TEXT = {
    "every byte": bytes(range(256)),
    "bytes of no encoding": b"\x81\x8d\x8f",
    "a NUL in a string": naming("a\0").encode(),
    "a NUL after much text": naming("a", "words " * 10_000).encode() + b"\0",
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-16 cut short": CLEAN.encode("utf-16")[:-1],
    "UTF-32": CLEAN.encode("utf-32"),
}


@pytest.mark.parametrize("case", NOT_TEXT)
def test_binary_data_is_refused(case, tmp_path):
    (tmp_path / "g.cgraph").write_bytes(NOT_TEXT[case])
    with pytest.raises(cgraph.CompileError, match="it is not a text file"):
        cgraph.compile(tmp_path / "g.cgraph", device="cpu")


@pytest.mark.parametrize("data", [b"", b"\n", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_has_no_graph(data, tmp_path):
    (tmp_path / "g.cgraph").write_bytes(data)
    with pytest.raises(cgraph.CompileError, match="has no `graph`"):
        cgraph.compile(tmp_path / "g.cgraph", device="cpu")


def test_only_reading_a_file_loads_the_decoder():
    code = f"import sys, cgraph.cli.main; cgraph.compile_source({PROGRAM!r}, device='cpu')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'charset_normalizer' not in sys.modules"], check=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("real", "whole"), [("<f4", "<i8"), (">f4", ">i8"), ("<f8", "<u2"), (">f8", ">i4")])
def test_any_order_width_or_byte_order(order, real, whole, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, k, w = (np.array(items, dtype, order=order) for items, dtype in ((X, real), (K, whole), (W, real)))
    (tmp_path / "g.cgraph").write_text(PROGRAM)
    model = cgraph.compile("g.cgraph", weights={"w": w}, device=device)
    model.save("m.safetensors")
    assert model(x, k).tolist() == Y == cgraph.load("m.safetensors", device=device)(x, k).tolist()
    np.save("x.npy", x)
    np.savez_compressed("k.npz", k=k)
    np.savez("w.npz", w=w)
    run("run", "g.cgraph", "x.npy", "k.npz", "--weights", "w.npz", "-o", "y.npy", "--device", device)
    assert np.load("y.npy").tolist() == Y and np.load("y.npy").dtype == np.float32


def test_an_archive_zipped_by_hand(tmp_path):
    np.savez(tmp_path / "w.npz", w=W)
    with zipfile.ZipFile(tmp_path / "w.npz", "a") as archive:
        archive.writestr("__MACOSX/._w.npy", "resource fork")
        archive.writestr("README.txt", "notes")
    assert cgraph.compile_source(PROGRAM, weights=tmp_path / "w.npz", device="cpu")(X, K).tolist() == Y


@pytest.mark.parametrize("name", ["mon modèle (n=2)", "音声 e\u0301", os.fsdecode(b"Latin-1 \xe9")], ids=ascii)
def test_paths_with_accents_and_spaces(name, tmp_path):
    (tmp_path / name).mkdir()
    model, program, weights, x, y, picture, saved = (
        tmp_path / name / f"{name}.{end}"
        for end in ("onnx", "cgraph", "safetensors", "npy", "y.npz", "dot", "saved.safetensors")
    )
    original = parsed("g (float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=np.float32(W))
    model.write_bytes(original.SerializeToString())
    np.save(x, X)
    run("import", model)
    run("check", program, "--weights", weights)
    run("draw", program, "-o", picture)
    cgraph.compile(program, weights=weights, device="cpu").save(saved)
    for words in ([model, x], [program, f"x={x}", "--weights", weights], [saved, x]):
        y.unlink(missing_ok=True)
        run("run", *words, "-o", y, "--device", "cpu")
        assert np.load(y)["y"].tolist() == [[22, 28], [49, 64]]
    assert "f32[N, 2]" in picture.read_text()

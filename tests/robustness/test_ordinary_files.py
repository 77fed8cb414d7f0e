"""Programs, arrays and paths as people have them give the same result as clean ones."""

import os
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

"""Damaged weights, saved models and inputs give a result or a `cgraph.Error`."""

import contextlib
import io
import json
import os
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import strategies as st
from support import RANDOMS, command, normal, search
from support.damage import INTEGERS, damaged_bytes

import cgraph
from cgraph.runtime.weights.saved import read_saved, write_saved

SAVED = Path(__file__).parents[1] / "saved" / "version_1.safetensors"


def scaling(weights, size=3, **options):
    source = f"graph g(x: f32[{size}]) -> (y) {{ weight w: f32[{size}] y = x * w }}"
    return cgraph.compile_source(source, weights=weights, device="cpu", **options)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npz(member, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr("w.npy", member)
    return stream.getvalue()


def claiming(shape, descr="<f4"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue() + np.float32([1, 2, 3]).tobytes()


ODD = st.sampled_from([*INTEGERS, 2**64, None, True, 1.5, "", "F32", "BF16", "F8_E4M3", "C64", "U64", "BOOL", {}])
SHAPES = st.lists(st.sampled_from([0, 1, 3, 3, -1, 2**31, 2**62, 2**64]), max_size=3)
DESCRIPTIONS = st.sampled_from(["<f4", ">f4", "<i4", "O", "S0", "V4", "<U1", "<c8", "<M8[s]", "V999999999", "?", 3])


@pytest.mark.rounds(1)
def test_damaged_arrays_load_or_are_refused(round, tmp_path):
    def check(random, header):
        member = claiming(*header) if header else damaged_bytes(npy(np.float32([1, 2, 3])), random)
        (tmp_path / "w.npy").write_bytes(member)
        (tmp_path / "w.npz").write_bytes(npz(member))
        (tmp_path / "torn.npz").write_bytes(damaged_bytes(npz(npy(np.float32([1, 2, 3]))), random))
        (tmp_path / "g.cgraph").write_text("graph g(w: f32[3]) -> (y) { y = w }")
        with contextlib.suppress(cgraph.WeightError):
            scaling(tmp_path / "w.npz")
        with contextlib.suppress(cgraph.WeightError):
            assert scaling(tmp_path / "torn.npz").weights["w"].tolist() == [1, 2, 3]
        result = command(
            "run", tmp_path / "g.cgraph", tmp_path / random.choice(["w.npy", "w.npz", "torn.npz"]), "--device=cpu"
        )
        assert result.exit_code == 0 or "error: " in result.stderr

    search(check, 40, round, RANDOMS, st.none() | st.tuples(SHAPES.map(tuple), DESCRIPTIONS))


@pytest.mark.rounds(1)
def test_a_damaged_header_never_changes_a_saved_model(round, tmp_path):
    def check(random, value):
        data, path = SAVED.read_bytes(), tmp_path / "m.safetensors"
        end = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:end])
        entry = header[random.choice([*header, *["__metadata__"] * 4])]
        entry[random.choice([*entry])] = value
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
        with contextlib.suppress(cgraph.WeightError):
            assert read_saved(path).checksum == read_saved(SAVED).checksum
        with pytest.raises(cgraph.WeightError):
            scaling(path)

    search(check, 60, round, RANDOMS, ODD | SHAPES)


@pytest.mark.parametrize("change", [{"precision": "f12"}, {"graph": "gone"}, {"source": "("}, {"weights": {}}])
def test_a_checksum_does_not_vouch_for_the_contents(change, tmp_path):
    write_saved(path := tmp_path / "m.safetensors", replace(read_saved(SAVED), **change))
    with pytest.raises(cgraph.Error, match=r"f12|gone|m\.safetensors|is missing"):
        cgraph.load(path)
    assert "weights" in change or "graph" in change or command("check", path).exit_code == 1


class Unreadable:
    shape = None

    def __array__(self, *arguments, **keywords):
        raise RuntimeError("it has been freed")


@pytest.mark.parametrize("value", [None, "abc", [[1], [2, 3]], [2**70] * 3, [1j] * 3, {"w": 1}, print, Unreadable()])
def test_a_mapping_may_hold_anything(value):
    odd = dict.fromkeys((3, None, b"w", ("w",), "", "w_g", "." * 100000), value)
    assert scaling(odd | {"w": [1, 2, 3]}, strict=False)(np.ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(cgraph.WeightError, match="`w`: "):
        scaling(odd | {"w": value})


def test_an_extra_that_cannot_be_read_matters_only_if_it_is_used(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.ones(3), notes=np.array([{}]))
    np.savez(tmp_path / "notes.npz", notes=np.array([{}]))
    eighth = torch.ones(3).to(torch.float8_e4m3fn)
    safetensors.torch.save_file({"w": torch.ones(3), "other": eighth}, tmp_path / "w.safetensors")
    safetensors.torch.save_file({"w": eighth}, tmp_path / "f8.safetensors")
    assert [scaling(tmp_path / name, strict=False).weights["w"].sum() for name in ("w.npz", "w.safetensors")] == [3, 3]
    for weights, cause in [(np.load(tmp_path / "notes.npz"), "is missing"), (tmp_path / "f8.safetensors", "F8_E4M3")]:
        with pytest.raises(cgraph.WeightError, match=cause):
            scaling(weights)


def test_a_path_that_is_too_long_or_in_bytes(tmp_path):
    with pytest.raises(cgraph.WeightError, match="cannot read"):
        cgraph.load("a" * 5000)
    np.savez(tmp_path / "w.npz", w=np.ones(3))
    assert scaling(*os.scandir(bytes(tmp_path))).weights["w"].sum() == 3


def test_a_header_that_understates_an_array_is_noticed(tmp_path):
    """Half of the bytes would make an array of the right shape, and the archive's checksum would not be reached."""
    data = npz(npy(np.ones(9999)), zipfile.ZIP_STORED)
    (tmp_path / "w.npz").write_bytes(data.replace(b"<f8", b"<f4"))
    with pytest.raises(cgraph.WeightError, match="holds more than the float32"):
        scaling(tmp_path / "w.npz", 9999)


@pytest.mark.parametrize(
    ("method", "cause"), [(zipfile.ZIP_DEFLATED, "inflates to"), (zipfile.ZIP_BZIP2, "compressed")]
)
def test_an_archive_cannot_inflate_without_bound(method, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("cgraph.runtime.weights.npz._INFLATED_BYTES", 0)
    (tmp_path / "w.npz").write_bytes(npz(npy(np.ones(200_000)), method))
    with pytest.raises(cgraph.WeightError, match=cause):
        scaling(tmp_path / "w.npz", 200_000)
    assert cause in command("run", SAVED, tmp_path / "w.npz", "--device=cpu").stderr
    np.savez_compressed(tmp_path / "w.npz", w=normal(9999))
    assert np.array_equal(scaling(tmp_path / "w.npz", 9999).weights["w"], normal(9999))

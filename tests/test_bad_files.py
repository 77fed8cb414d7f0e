"""Damaged and extravagant files give a result or a `cgraph.Error`, and names stay text.

`CGRAPH_FUZZ_SCALE=100 pytest tests/test_bad_files.py` draws a hundred times as many cases.
"""

import contextlib
import io
import json
import os
import random
import re
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from damage import INTEGERS, NAMES, damaged_bytes, damaged_model, parts, valid_model, written_models
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import assert_same, by_runtime, imported, parsed
from support import normal, one_line

import cgraph
from cgraph.cli.main import main
from cgraph.compiler.ops import OPERATIONS
from cgraph.runtime.saved import read_saved, write_saved

SAVED = Path(__file__).with_name("saved") / "version_1.safetensors"
RANDOMS = st.integers(0, 2**32).map(random.Random)


def fuzz(count):
    examples = count * int(os.environ.get("CGRAPH_FUZZ_SCALE", 1))
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def command(*words):
    return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)


def scaling(weights, size=3):
    source = f"graph g(x: f32[{size}]) -> (y) {{ weight w: f32[{size}] y = x * w }}"
    return cgraph.compile_source(source, weights=weights, device="cpu")


def graph(body, functions="", **constants):
    """Its input is `x`, and its output `y`."""
    head = '<domain: "local", opset_import: ["": 19, "local": 1]>'
    model = parsed(f"g (float[N] x) => (float[] y) {{ {body} }} {functions.replace('def', head)}", 19, **constants)
    model.opset_import.add(domain="local", version=1)
    model.graph.output[0].ClearField("type")
    return model


def repeated(step, count):
    return " ".join(step.replace("$", str(k)).replace("#", str(k + 1)) for k in range(count))


def ones(*shape):
    return np.ones(shape, np.float32)


# ONNX files


def test_the_models_that_get_damaged_are_valid(tmp_path):
    for model in written_models():
        assert np.isfinite(imported(model, tmp_path)(normal(2, 4, 6))).all()


@fuzz(100)
@given(RANDOMS)
def test_a_damaged_model_imports_or_is_refused(folder, random):
    model = valid_model(random)
    if random.random() < 0.2:
        (folder / "m.onnx").write_bytes(damaged_bytes(model.SerializeToString(), random))
    else:
        (folder / "m.onnx").write_bytes(damaged_model(model, random).SerializeToString())
    with contextlib.suppress(cgraph.CompileError):
        cgraph.compile(folder / "m.onnx", device="cpu")


BIG, WORK, OPERATIONS_LIMIT = 1 << 33, "elements of work", "operations, the limit"
TWICE = "If(c) <then_branch: graph = @g, else_branch: graph = @g>"
EXTRAVAGANT = {
    "filled": (WORK, lambda: graph("y = ConstantOfShape(s)", s=[BIG])),
    "filled by a folded size": (WORK, lambda: graph(
        "a = Shape(x) b = Concat<axis = 0>(a, s) c = Gather(b, k) d = Gather(b, j) y = Expand(d, c)",
        s=[BIG, 3], k=[1], j=[2])),
    "expanded": (WORK, lambda: graph("e = Expand(k, s) y = Exp(e)", k=ones(2), s=[BIG, 2])),
    "tiled": (WORK, lambda: graph("y = Tile(k, s)", k=ones(2), s=[BIG])),
    "range": (WORK, lambda: graph("y = Range(a, b, a)", a=1, b=BIG)),
    "doubled": (WORK, lambda: graph(repeated("k# = Concat<axis = 0>(k$, k$)", 40) + "y = Neg(k40)", k0=[1, 2])),
    "outer product": (WORK, lambda: graph(
        "a = ConstantOfShape(s) b = Transpose(a) y = MatMul(a, b)", s=[60_000, 1])),
    "summed from nothing": (WORK, lambda: graph(
        "a = ConstantOfShape(s) y = ReduceSum(a, k)", s=[0, BIG], k=[0])),
    "padded and cropped": (WORK, lambda: graph(
        "a = ConstantOfShape(s) y = Pad(a, p)", s=[1, 60_000], p=[60_000, 0, 0, -59_999])),
    "padded and strided": (WORK, lambda: graph(
        f"y = Conv<pads = [{1 << 30}, 0], strides = [{1 << 30}]>(k, k)", k=ones(1, 1, 1))),
    "spread and cropped": (WORK, lambda: graph(
        f"y = ConvTranspose<pads = [{1 << 30}, 0], strides = [{1 << 30}]>(k, k)", k=ones(1, 1, 2))),
    "pooled": (WORK, lambda: graph(
        "y = MaxPool<kernel_shape = [20000, 20000], pads = [10000, 10000, 10000, 10000]>(k)", k=ones(1, 1, 1, 1))),
    "resized": (WORK, lambda: graph(
        'a = ConstantOfShape(s) y = Resize<mode = "linear">(a, , , t)', s=[1, 1, 2, 50_000], t=[1, 1, 50_000, 2])),
    "recurrent": (WORK, lambda: graph("a = ConstantOfShape(s) y = RNN(a, k, k)", s=[60_000, 1, 1], k=ones(1, 1, 1))),
    "cell": (WORK, lambda: graph(
        "a = ConstantOfShape(s) y = RNN<clip = 1.0>(a, k, k)", s=[60_000, 1, 1], k=ones(1, 1, 1))),
    "Fourier basis": (WORK, lambda: graph("a = Unsqueeze(x, k) y = STFT(a, n, , n)", k=[0, 2], n=100_000)),
    "scattered": (WORK, lambda: graph(
        "a = Reshape<allowzero = 1>(x, s) y = ScatterND(a, k, u)", s=[BIG, 0], k=[[0]], u=ones(1, 0))),
    "split": (OPERATIONS_LIMIT, lambda: graph(
        "a = Reshape(x, s) b = SplitToSequence(a) y = SequenceAt(b, k)", s=[BIG], k=0)),
    "split often": (OPERATIONS_LIMIT, lambda: graph("a0 = Reshape(x, s)" + repeated(
        "b$ = SplitToSequence(a$) a# = ConcatFromSequence<axis = 0>(b$)", 200) + "y = Neg(a200)", s=[1000])),
    "squared size": (OPERATIONS_LIMIT, lambda: graph(
        "a = Shape(x) s0 = Add(a, k)" + repeated("s# = Mul(s$, s$)", 40) + "y = Neg(s40)", k=[1])),
    "long shape": ("4096 elements at most", lambda: graph(
        "s = ConstantOfShape<value = int64[1] {1}>(n) y = Reshape(x, s)", n=[60_000])),
    "nested sequences": ("is given a sequence", lambda: graph("s0 = SequenceConstruct(x)" + repeated(
        "s# = SequenceConstruct(s$, s$)", 40) + "y = ConcatFromSequence<axis = 0>(s40)")),
    "functions": (OPERATIONS_LIMIT, lambda: graph("y = local.F0(x)", repeated(
        "def F$ (a) => (b) { t = local.F#(a) b = local.F#(t) }", 40) + "def F40 (a) => (b) { b = Neg(a) }")),
    "functions of constants": (WORK, lambda: graph("y = local.F0(x)", repeated(
        "def F$ (a) => (b) { t = local.F#(a) b = local.F#(t) }", 8)
        + f'def F8 (a) => (b) {{ b = Constant<value_string = "{"k" * 500_000}">() }}')),
    "functions of graphs": (OPERATIONS_LIMIT, lambda: graph(
        "y = local.F0<g = h () => (float[] z) { z = Neg(x) }>(c)", repeated(
        f"def F$ <g> (c) => (b) {{ b = local.F#<g = h () => (float[] z) {{ z = {TWICE} }}>(c) }}", 40)
        + f"def F40 <g> (c) => (b) {{ b = {TWICE} }}", c=True)),
    "recursion": ("`F` calls itself", lambda: graph("y = local.F(x)", "def F (a) => (b) { b = local.F(a) }")),
}  # fmt: skip


@pytest.mark.parametrize("name", EXTRAVAGANT)
def test_a_small_model_cannot_ask_for_much(name, tmp_path, monkeypatch):
    """Under lower limits, so that those which creep up on them get there soon."""
    monkeypatch.setattr("cgraph.compiler.importers.budget._OPERATIONS", 1 << 10)
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 1 << 22)
    cause, model = EXTRAVAGANT[name]
    with pytest.raises(cgraph.CompileError, match=cause):
        imported(model(), tmp_path)


def test_the_limits_grow_with_the_file_and_spare_what_depends_on_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 0)
    model, k = graph("a = Neg(k) y = Add(x, a)", k=normal(9999)), normal(9999)
    for external in (False, True):
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
        assert np.array_equal(cgraph.compile(tmp_path / "m.onnx", device="cpu")(0 * k), -k)
    huge = imported(graph("a = Shape(x) b = Concat<axis = 0>(a, s) y = ConstantOfShape(b)", s=[BIG]), tmp_path)
    assert str(huge.outputs["y"]) == f"f32[N, {BIG}]"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Neg(x) y = Relu(a) a = Abs(x)", "two tensors the name `a`"),
        ("y = Relu(x) x = Constant<value_float = 1.0>()", "two tensors the name `x`"),
        ("y = ReduceSum<keepdims = 2>(x)", "`keepdims` must be 0 or 1, found 2"),
        ("y = Constant<value = 1.5>()", "`value` is not a tensor"),
    ],
)
def test_a_graph_with_no_one_meaning_is_refused(body, cause, tmp_path):
    with pytest.raises(cgraph.CompileError, match=cause):
        imported(graph(body), tmp_path)


def test_a_branch_may_use_the_name_of_its_nodes_output(tmp_path):
    branch = "h () => (float[] y) { y = Neg(x) }"
    assert imported(graph(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>", c=True), tmp_path)([2]) == -2


def test_a_functions_defaults_are_kept(tmp_path):
    functions = """def Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    def Outer <s> (a) => (b) { b = local.Leaky<slope: float = @s>(a) }"""
    model = graph("a = local.Leaky(x) b = local.Leaky<slope = 3.0>(a) y = local.Outer<s = 5.0>(b)", functions)
    assert imported(model, tmp_path)([-2.0]).tolist() == [-15]
    with pytest.raises(cgraph.CompileError, match="passed a missing attribute as `slope`"):
        imported(graph("y = local.Outer(x)", functions), tmp_path)


# External data

HOLDERS = {
    "initializer": lambda: graph("y = Mul(x, k)", k=ones(2)),
    "attribute": lambda: graph("k = Constant<value = float[2] {1, 1}>() y = Mul(x, k)"),
    "branch": lambda: graph(f"y = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>", c=True),
    "function": lambda: graph(
        "y = local.F(x, c)", f"def F (x, c) => (y) {{ y = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}> }}",
        c=True),
}  # fmt: skip
BRANCH = "h () => (float[] z) <float[2] k = {1, 1}> { z = Mul(x, k) }"


def with_external_data(model, path, **entries):
    for tensor in parts(model):
        if isinstance(tensor, onnx.TensorProto) and tensor.data_type == tensor.FLOAT:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=1, data_location=1))
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("holder", HOLDERS)
def test_external_data_stays_in_the_models_folder(holder, tmp_path, monkeypatch):
    (own := tmp_path / "modèle à moi").mkdir()
    monkeypatch.chdir(tmp_path)
    np.float32([9, 2, 3, 9]).tofile(own / "own")
    for name in ("outside", "linked"):
        np.float32([7, 7]).tofile(name)
    (own / "symbolic").symlink_to(tmp_path / "outside")
    (own / "up").symlink_to(tmp_path)
    (own / "hard").hardlink_to(tmp_path / "linked")
    path = with_external_data(HOLDERS[holder](), own / "m.onnx", location="own", offset=4, length=8)
    assert cgraph.compile(path.relative_to(tmp_path), device="cpu")([1, 1]).tolist() == [2, 3]
    places = [
        "outside",
        "../outside",
        tmp_path / "outside",
        "symbolic",
        "up/outside",
        "hard",
        "",
        ".",
        "#/../../outside",
    ]
    ranges = [{"offset": -8}, {"offset": 17}, {"length": BIG}, {"length": -1}, {"offset": 12, "length": 8}]
    wrong = [*({"location": each} for each in places), *({"location": "own"} | each for each in ranges)]
    for entries in [*wrong, {"location": "outside", "basepath": tmp_path}, {"location": "own\0/../../outside"}]:
        with pytest.raises(cgraph.CompileError, match="cannot read the external data"):
            cgraph.compile(with_external_data(HOLDERS[holder](), path, **entries))


def test_one_file_of_data_is_not_read_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 0)
    ones(10_000).tofile(tmp_path / "data")
    model = graph("y = Neg(x)", **{f"k{k}": ones(1) for k in range(100)})
    with pytest.raises(cgraph.CompileError, match=f"with its external data.*{WORK}"):
        cgraph.compile(with_external_data(model, tmp_path / "m.onnx", location="data"))


# Names

NAMED = """g (float[T, 1, 2] x, float[2] z) => (float[] y, float[] h) {
    [n1] a = MatMul(x, w) [n2] b, h = GRU<hidden_size = 2>(a, r, r) [n3] c = Add(b, z) [n4] d = Mul(c, v)
    [n5] e = Relu(d) [n6] f = Cast<to = 11>(e) [n7] g = Cast<to = 1>(f) [n8] y = Sum(g, d, e)
}"""
WORDS = [*OPERATIONS, "graph", "cell", "state", "for", "none", "inf", "nan", "f32", "float", "zeros", "gru_cell"]
WORDS += ["_", "lambda", "hidden", "name", "ﬁ", "fi", "w.weight", "__metadata__", "v0", "#", "\u2028", "\u202e"]


@fuzz(10)
@given(RANDOMS)
def test_no_name_changes_what_a_model_means(folder, random):
    model = parsed(NAMED, w=normal(2, 2), r=normal(1, 6, 2), v=normal(2))
    inputs, old = (normal(3, 1, 2), normal(2)), re.findall(r"\w+", "x z y h a b c d e f g w r v")
    for each in model.graph.output:
        each.ClearField("type")
    expected = by_runtime(model, *inputs)
    pool = [*{*filter(None, NAMES), *random.sample(WORDS, 20), "cast", "gru", "linear", "mul"}]
    new = dict(zip(old, random.sample(sorted(pool), len(old))))
    for part in parts(model):
        if isinstance(part, onnx.NodeProto):
            part.input[:], part.output[:] = [new[name] for name in part.input], [new[name] for name in part.output]
        if isinstance(part, onnx.NodeProto | onnx.GraphProto | onnx.ValueInfoProto | onnx.TensorProto):
            part.name = new.get(part.name, random.choice(sorted(pool)))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = random.choice(sorted(pool))
    compiled = imported(model, folder)
    assert_same(compiled(*inputs), expected, context=compiled.source)


def named(name):
    text = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return one_line("x: f32[T, N, 2]", f'x |> linear(8, name="{text}") |> erf |> gru(4, name="{text}2") |> softmax(-1)')


HOSTILE = '*/ "\\\n#error </script> ../../a \0 \ud800 é'


def test_generated_cuda_holds_no_name():
    assert named(HOSTILE).dump("cuda") == named("plain").dump("cuda")


def test_a_name_that_no_file_can_hold_is_refused_or_escaped(tmp_path):
    with pytest.raises(cgraph.WeightError, match="cannot hold this model"):
        named(HOSTILE).save(tmp_path / "m.safetensors")
    named(name := HOSTILE.replace("\ud800", "")).save(tmp_path / "m.safetensors")
    assert f"{name}.weight" in cgraph.load(tmp_path / "m.safetensors", device="cpu").weights
    assert [path.name for path in tmp_path.iterdir()] == ["m.safetensors"]
    dot = named(HOSTILE).draw("dot")
    assert dot.replace("\n", "").isprintable() and "</script>" not in dot and "\n#error" not in dot


@pytest.mark.parametrize(("name", "status"), [("../up", 1), ("/root", 1), ("..\\\\up", 1), ("C:up", 1), ("a/b", 0)])
def test_no_member_of_an_archive_leads_out_of_it(name, status, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("g.cgraph").write_text(f'graph g(x: f32[2]) -> (y) {{ y = linear(x, 2, name="{name}") }}')
    np.save("x.npy", ones(2))
    result = command("run", "g.cgraph", "x.npy", "--fetch", name.replace("\\\\", "\\"), "-o", "y.npz", "--device=cpu")
    assert result.exit_code == status
    assert "cannot name a member" in result.stderr if status else [*np.load("y.npz")] == [name]


def test_import_names_its_files_after_the_file_alone(tmp_path):
    model = graph("y = Mul(x, k)", k=normal(2))
    model.graph.name = model.graph.initializer[0].name = model.graph.node[0].input[1] = "../../up"
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    onnx.save(model, inner / "m.onnx")
    assert command("import", inner / "m.onnx").exit_code == 0
    assert {*tmp_path.rglob("*.*")} == {inner / f"m.{suffix}" for suffix in ("onnx", "cgraph", "safetensors")}


# Weights, saved models and inputs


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


@fuzz(40)
@given(RANDOMS, st.none() | st.tuples(SHAPES.map(tuple), DESCRIPTIONS))
def test_damaged_arrays_load_or_are_refused(folder, random, header):
    member = claiming(*header) if header else damaged_bytes(npy(np.float32([1, 2, 3])), random)
    (folder / "w.npy").write_bytes(member)
    (folder / "w.npz").write_bytes(npz(member))
    (folder / "torn.npz").write_bytes(damaged_bytes(npz(npy(np.float32([1, 2, 3]))), random))
    (folder / "g.cgraph").write_text("graph g(w: f32[3]) -> (y) { y = w }")
    with contextlib.suppress(cgraph.WeightError):
        scaling(folder / "w.npz")
    with contextlib.suppress(cgraph.WeightError):
        assert scaling(folder / "torn.npz").weights["w"].tolist() == [1, 2, 3]
    result = command("run", folder / "g.cgraph", folder / random.choice(["w.npy", "w.npz", "torn.npz"]), "--device=cpu")
    assert result.exit_code == 0 or result.stderr.startswith("error: ")


@fuzz(60)
@given(RANDOMS, ODD | SHAPES)
def test_a_damaged_header_never_changes_a_saved_model(folder, random, value):
    data, path = SAVED.read_bytes(), folder / "m.safetensors"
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
    assert scaling(odd | {"w": [1, 2, 3]})(ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(cgraph.WeightError, match="`w`: "):
        scaling(odd | {"w": value})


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
    monkeypatch.setattr("cgraph.runtime.numpy_files._INFLATED_BYTES", 0)
    (tmp_path / "w.npz").write_bytes(npz(npy(ones(200_000)), method))
    with pytest.raises(cgraph.WeightError, match=cause):
        scaling(tmp_path / "w.npz", 200_000)
    assert cause in command("run", SAVED, tmp_path / "w.npz", "--device=cpu").stderr
    np.savez_compressed(tmp_path / "w.npz", w=normal(9999))
    assert np.array_equal(scaling(tmp_path / "w.npz", 9999).weights["w"], normal(9999))

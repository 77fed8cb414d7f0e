"""A damaged or extravagant ONNX file gives a result or a `cgraph.Error`, and keeps to its folder."""

import contextlib

import numpy as np
import onnx
import pytest
from support import RANDOMS, normal, search
from support.damage import damaged_bytes, damaged_model, parts, valid_model, written_models
from support.onnx_models import imported, small_model

import cgraph
from cgraph.compiler.importers.entry import import_onnx


def repeated(step, count):
    return " ".join(step.replace("$", str(k)).replace("#", str(k + 1)) for k in range(count))


def nested_loops(depth, input="x", output="y"):
    if not depth:
        return f"{output} = Softmax({input})"
    head = f"(int64 i{depth}, bool c{depth}, float[] a{depth}) => (bool c{depth}, float[] b{depth})"
    body = nested_loops(depth - 1, f"a{depth}", f"b{depth}")
    return f"{output} = Loop(n, , {input}) <body = h {head} {{ {body} }}>"


def ones(*shape):
    return np.ones(shape, np.float32)


def test_the_models_that_get_damaged_are_valid(tmp_path):
    for model in written_models():
        assert np.isfinite(imported(model, tmp_path)(normal(2, 4, 6))).all()


@pytest.mark.rounds(1)
def test_a_damaged_model_imports_or_is_refused(round, tmp_path, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 1 << 26)  # or some would fill gigabytes

    def check(random):
        model = valid_model(random)
        if random.random() < 0.2:
            (tmp_path / "m.onnx").write_bytes(damaged_bytes(model.SerializeToString(), random))
        else:
            (tmp_path / "m.onnx").write_bytes(damaged_model(model, random).SerializeToString())
        with contextlib.suppress(cgraph.CompileError):
            cgraph.compile(tmp_path / "m.onnx", device="cpu")

    search(check, 100, round, RANDOMS)


BIG, WORK, OPERATIONS_LIMIT = 1 << 33, "elements of work", "operations, the limit"
TWICE = "If(c) <then_branch: graph = @g, else_branch: graph = @g>"
EXTRAVAGANT = {
    "filled": (WORK, lambda: small_model("y = ConstantOfShape(s)", s=[BIG])),
    "filled by a folded size": (WORK, lambda: small_model(
        "a = Shape(x) b = Concat<axis = 0>(a, s) c = Gather(b, k) d = Gather(b, j) y = Expand(d, c)",
        s=[BIG, 3], k=[1], j=[2])),
    "expanded": (WORK, lambda: small_model("e = Expand(k, s) y = Exp(e)", k=ones(2), s=[BIG, 2])),
    "tiled": (WORK, lambda: small_model("y = Tile(k, s)", k=ones(2), s=[BIG])),
    "range": (WORK, lambda: small_model("y = Range(a, b, a)", a=1, b=BIG)),
    "doubled": (WORK, lambda: small_model(repeated("k# = Concat<axis = 0>(k$, k$)", 40) + "y = Neg(k40)", k0=[1, 2])),
    "outer product": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) b = Transpose(a) y = MatMul(a, b)", s=[60_000, 1])),
    "summed from nothing": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) y = ReduceSum(a, k)", s=[0, BIG], k=[0])),
    "padded and cropped": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) y = Pad(a, p)", s=[1, 60_000], p=[60_000, 0, 0, -59_999])),
    "padded and strided": (WORK, lambda: small_model(
        f"y = Conv<pads = [{1 << 30}, 0], strides = [{1 << 30}]>(k, k)", k=ones(1, 1, 1))),
    "spread and cropped": (WORK, lambda: small_model(
        f"y = ConvTranspose<pads = [{1 << 30}, 0], strides = [{1 << 30}]>(k, k)", k=ones(1, 1, 2))),
    "pooled": (WORK, lambda: small_model(
        "y = MaxPool<kernel_shape = [20000, 20000], pads = [10000, 10000, 10000, 10000]>(k)", k=ones(1, 1, 1, 1))),
    "resized": (WORK, lambda: small_model(
        'a = ConstantOfShape(s) y = Resize<mode = "linear">(a, , , t)', s=[1, 1, 2, 50_000], t=[1, 1, 50_000, 2])),
    "recurrent": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) y = RNN(a, k, k)", s=[60_000, 1, 1], k=ones(1, 1, 1))),
    "cell": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) y = RNN<clip = 1.0>(a, k, k)", s=[60_000, 1, 1], k=ones(1, 1, 1))),
    "transform": (WORK, lambda: small_model("y = DFT(k, n)", k=ones(1, 4, 1), n=100_003)),
    "frames": (WORK, lambda: small_model(
        "a = ConstantOfShape(s) y = STFT(a, k, , n)", s=[1, 20_000, 1], k=1, n=10_000)),
    "window": (WORK, lambda: small_model("y = HannWindow(n)", n=BIG)),
    "mel filters": (WORK, lambda: small_model("y = MelWeightMatrix(n, n, n, f, f)", n=60_000, f=np.float32(1))),
    "folded": (WORK, lambda: small_model(
        f"y = Col2Im<strides = [{BIG}, 1]>(k, s, b)", k=ones(1, 1, 2), s=[BIG + 1, 1], b=[1, 1])),
    "split": (OPERATIONS_LIMIT, lambda: small_model(
        "a = Reshape(x, s) b = SplitToSequence(a, k) y = SequenceAt(b, k)", s=[BIG], k=2)),
    "taken apart": (OPERATIONS_LIMIT, lambda: small_model(
        "a = Reshape(x, s) b = SplitToSequence(a) c = SequenceErase(b) y = SequenceAt(c, k)", s=[BIG], k=0)),
    "nested loops to unroll": (OPERATIONS_LIMIT, lambda: small_model(nested_loops(12), n=20)),
    "nested loops on a constant": (WORK, lambda: small_model(nested_loops(12, input="k"), n=200, k=ones(2))),
    "loop on a large constant": (WORK, lambda: small_model(
        "a = ConstantOfShape(s)" + nested_loops(1, input="a"), n=200, s=[1, 10_000])),
    "split often": (OPERATIONS_LIMIT, lambda: small_model("a0 = Reshape(x, s)" + repeated(
        "b$ = SplitToSequence(a$, k) a# = ConcatFromSequence<axis = 0>(b$)", 200) + "y = Neg(a200)", s=[1000], k=2)),
    "squared size": ("a symbolic size grows", lambda: small_model(
        "a = Shape(x) s0 = Add(a, k)" + repeated("s# = Mul(s$, s$)", 40) + "y = Neg(s40)", k=[1])),
    "long shape": ("4096 elements at most", lambda: small_model(
        "s = ConstantOfShape<value = int64[1] {1}>(n) y = Reshape(x, s)", n=[60_000])),
    "nested sequences": ("is given a sequence", lambda: small_model("s0 = SequenceConstruct(x)" + repeated(
        "s# = SequenceConstruct(s$, s$)", 40) + "y = ConcatFromSequence<axis = 0>(s40)")),
    "functions": (OPERATIONS_LIMIT, lambda: small_model("y = local.F0(x)", repeated(
        "def F$ (a) => (b) { t = local.F#(a) b = local.F#(t) }", 40) + "def F40 (a) => (b) { b = Neg(a) }")),
    "functions of constants": (WORK, lambda: small_model("y = local.F0(x)", repeated(
        "def F$ (a) => (b) { t = local.F#(a) b = local.F#(t) }", 8)
        + f'def F8 (a) => (b) {{ b = Constant<value_string = "{"k" * 500_000}">() }}')),
    "functions of graphs": (OPERATIONS_LIMIT, lambda: small_model(
        "y = local.F0<g = h () => (float[] z) { z = Neg(x) }>(c)", repeated(
        f"def F$ <g> (c) => (b) {{ b = local.F#<g = h () => (float[] z) {{ z = {TWICE} }}>(c) }}", 40)
        + f"def F40 <g> (c) => (b) {{ b = {TWICE} }}", c=True)),
    "recursion": ("`F` calls itself", lambda: small_model("y = local.F(x)", "def F (a) => (b) { b = local.F(a) }")),
}  # fmt: skip


@pytest.mark.parametrize("name", EXTRAVAGANT)
def test_a_small_model_cannot_ask_for_much(name, tmp_path, monkeypatch):
    """Under lower limits, so that those which creep up on them get there soon."""
    monkeypatch.setattr("cgraph.compiler.importers.budget._OPERATIONS", 1 << 10)
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 1 << 22)
    cause, model = EXTRAVAGANT[name]
    with pytest.raises(cgraph.CompileError, match=cause):
        imported(model(), tmp_path)


def test_mel_filters_are_refused_before_their_corners_are_worked_out(monkeypatch):
    monkeypatch.setattr(np, "linspace", None)
    with pytest.raises(cgraph.CompileError, match=WORK):
        imported(small_model("y = MelWeightMatrix(n, k, k, f, f)", n=4_000_000_000, k=2, f=np.float32(1)))


def test_a_small_model_may_have_a_constant_as_large_as_a_batch_of_images(tmp_path):
    onnx.save(small_model("a = ConstantOfShape(s) y = Exp(a)", s=[1, 64, 1080, 1920]), tmp_path / "m.onnx")
    assert "[1, 64, 1080, 1920]" in import_onnx(tmp_path / "m.onnx").text


def test_the_limits_grow_with_the_file_and_spare_what_depends_on_the_call(tmp_path, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.importers.budget._WORK", 0)
    model, k = small_model("a = Neg(k) y = Add(x, a)", k=normal(9999)), normal(9999)
    for external in (False, True):
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external)
        assert np.array_equal(cgraph.compile(tmp_path / "m.onnx", device="cpu")(0 * k), -k)
    huge = imported(small_model("a = Shape(x) b = Concat<axis = 0>(a, s) y = ConstantOfShape(b)", s=[BIG]), tmp_path)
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
        imported(small_model(body), tmp_path)


def test_a_branch_may_use_the_name_of_its_nodes_output(tmp_path):
    branch = "h () => (float[] y) { y = Neg(x) }"
    assert (
        imported(small_model(f"y = If(c) <then_branch = {branch}, else_branch = {branch}>", c=True), tmp_path)([2])
        == -2
    )


def test_a_functions_defaults_are_kept(tmp_path):
    functions = """def Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    def Outer <s> (a) => (b) { b = local.Leaky<slope: float = @s>(a) }"""
    model = small_model("a = local.Leaky(x) b = local.Leaky<slope = 3.0>(a) y = local.Outer<s = 5.0>(b)", functions)
    assert imported(model, tmp_path)([-2.0]).tolist() == [-15]
    with pytest.raises(cgraph.CompileError, match="passed a missing attribute as `slope`"):
        imported(small_model("y = local.Outer(x)", functions), tmp_path)


# External data

HOLDERS = {
    "initializer": lambda: small_model("y = Mul(x, k)", k=ones(2)),
    "attribute": lambda: small_model("k = Constant<value = float[2] {1, 1}>() y = Mul(x, k)"),
    "branch": lambda: small_model(f"y = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>", c=True),
    "function": lambda: small_model(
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
    model = small_model("y = Neg(x)", **{f"k{k}": ones(1) for k in range(100)})
    with pytest.raises(cgraph.CompileError, match=f"with its external data.*{WORK}"):
        cgraph.compile(with_external_data(model, tmp_path / "m.onnx", location="data"))

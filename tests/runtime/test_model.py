"""Calling a model, and giving it weights."""

import pickle
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from support import EXAMPLES, normal, one_line

import cgraph
from cgraph.runtime.cuda.device import libraries

PAIR = "graph g(a: f32[N, 2], n: i32[N]) -> (total, same) { total = sum(a, 1) + n same = a }"


def test_inputs_by_position_or_name_give_a_named_tuple(device):
    model, a = cgraph.compile_source(PAIR, device=device), np.float32([[1, 2]])
    for result in (model(a, [4]), model(n=[4], a=a), model(a, n=np.uint8([4]))):
        assert result._fields == ("total", "same") and result.total.tolist() == [7]
        assert not np.shares_memory(result.same, a)
    assert model.device.startswith(device) and model.source == PAIR


def test_any_layout_and_float_width_is_accepted(device):
    model, x = one_line("x: f32[2, 3]", "x + 1", device=device), np.arange(6.0).reshape(2, 3)
    for form in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(ml_dtypes.bfloat16),
        x.astype(int),
        x[::-1].copy()[::-1],
    ):
        assert model(form).dtype == np.float32 and np.array_equal(model(form), x + 1)


def quietly(make):
    with warnings.catch_warnings(action="ignore"):
        return make()


class Sparse:
    """Like SciPy's, CuPy's and JAX's sparse arrays."""

    def todense(self):
        return np.ones((2, 2))


ONES, MASKED = torch.ones(2, 2), np.ma.array(np.ones((2, 2)), mask=np.eye(2))
NARROW = ("int8", "int16", "uint8", "uint16", "uint32", "uint64", "bool")
NOT_FLOATS = {
    **{name: (lambda name=name: np.ones((2, 2), name), f"found {name}") for name in NARROW},
    **{f"torch.{name}": (lambda name=name: ONES.to(getattr(torch, name)), f"found {name}") for name in NARROW},
    "big-endian samples": (lambda: np.ones((2, 2), ">i2"), "found int16"),
    "samples beside floats": (lambda: [np.int16([1, 2]), [1.0, 2.0]], "found int16"),
    "masked": (lambda: MASKED, "mask"),
    "masked rows": (lambda: [*MASKED], "mask"),
    "masked element": (lambda: [[1, 2], (3, np.ma.masked)], "mask"),
    "masked tensor": (lambda: torch.masked.masked_tensor(ONES, ONES > 1), "mask"),
    "quantised": (lambda: torch.quantize_per_tensor(ONES, 0.1, 0, torch.qint32), "dequantize"),
    "coo": (ONES.to_sparse, "to_dense"),
    "csr": (ONES.to_sparse_csr, "to_dense"),
    "csc": (ONES.to_sparse_csc, "to_dense"),
    "bsr": (lambda: ONES.to_sparse_bsr((1, 1)), "to_dense"),
    "other sparse": (Sparse, "sparse"),
    "nested": (lambda: torch.nested.nested_tensor([*ONES]), "nested"),
    "jagged": (lambda: torch.nested.nested_tensor([*ONES], layout=torch.jagged), "nested"),
}


@pytest.mark.filterwarnings("ignore:.*masked element")
@pytest.mark.parametrize("kind", NOT_FLOATS)
def test_what_is_not_plain_floats_is_refused_wherever_it_enters(kind, device):
    given, text = quietly(NOT_FLOATS[kind][0]), NOT_FLOATS[kind][1]
    model, plain = one_line("x: f32[T, 2], b: f32[2, 2]", "matmul(x, b)", device=device), np.ones((2, 2))
    stream = model.stream("T", b=plain)
    for use in (lambda: model(given, plain), lambda: model.stream("T", b=given), lambda: stream.push(given)):
        with pytest.raises(cgraph.InputError, match=text):
            use()
    assert stream.push([[1, 2]]).tolist() == [[3, 3]]
    with pytest.raises(cgraph.WeightError, match=f"`w`: .*{text}"):
        one_line("x: f32[2, 2]", "x  weight w: f32[2, 2]", weights={"w": given})


@pytest.mark.gpu
def test_what_is_not_plain_floats_is_refused_on_the_gpu():
    import cupy
    import cupyx.scipy.sparse

    model, ones = one_line("x: f32[2, 2]", "x + 1", device="cuda"), cupy.ones((2, 2))
    refused = [ones.astype("int16"), ones.astype("uint8"), cupyx.scipy.sparse.csr_matrix(ones)]
    if torch.cuda.is_available():
        kinds = ("torch.int16", "torch.uint8", "coo", "csr", "csc", "bsr", "nested", "quantised")
        refused += [quietly(NOT_FLOATS[kind][0]).cuda() for kind in kinds]
    for given in refused:
        with pytest.raises(cgraph.InputError):
            model(given)
    assert model(ones.astype("int32")).tolist() == [[2, 2], [2, 2]]


def test_wide_integers_convert_to_floats_and_narrow_ones_to_integers(device):
    model = one_line("x: f32[2], n: i64[2]", "x + n", device=device)
    for x in ([1, 2], np.int32([1, 2]), torch.tensor([1, 2]), [np.int64(1), 2.0]):
        for n in (np.uint8([3, 4]), [np.int16(3), 4]):
            assert model(x, n).tolist() == [4, 6]


def test_torch_in_gives_torch_out(device):
    result = one_line("x: bf16[2]", "x * 2", device=device)(torch.tensor([1.0, 2], requires_grad=True).bfloat16())
    assert result.dtype == torch.bfloat16 and result.tolist() == [2, 4]


def test_later_calls_never_overwrite_a_result(device):
    model = one_line("x: f32[1]", "x + 1", device=device)
    assert [result.item() for result in [model([k]) for k in range(4)]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("positional", "named", "text"),
    [
        ([[[1, 2]]], {}, r"needs `n`; it takes a: f32\[N, 2\], n: i32\[N\]"),
        ([[[1, 2]], [1], [1]], {}, "given 3 inputs"),
        ([[[1, 2]]], {"m": [1]}, "no input `m`"),
        ([[[1, 2]], [1]], {"a": [1]}, "`a` twice"),
        ([[1, 2], [1]], {}, r"`a` must be f32\[N, 2\], found the shape \[2\]"),
        ([[[1, 2]], [1, 1]], {}, r"`n` must be i32\[N\] where N = 1, found the shape \[2\]"),
        ([[[1, 2]], [1.0]], {}, "expected i32, found float64"),
        ([[[1, 2]], [2**31]], {}, "do not fit in i32"),
        ([[[1j, 2]], [1]], {}, "found complex128"),
        (["a.npy", [1]], {}, "must be an array, found str"),
    ],
)
def test_wrong_inputs(positional, named, text, device):
    with pytest.raises(cgraph.InputError, match=text):
        cgraph.compile_source(PAIR, device=device)(*positional, **named)


@pytest.mark.parametrize(
    ("statement", "text"),
    [
        ("y = conv1d(x, 1, 6)", "at least 6 on axis 2"),
        ('y = rearrange(x, "n c (t k) -> n c t k", k=2)', "factor of 2"),
        ('y = pad(x, [5, 0], "reflect")', "reflect padding"),
        ("y: f32[N, 1, T] = x |> max_pool1d(2) |> conv_transpose1d(1, 2, 2)", "declared as"),
        ("y = x + permute(x, [2, 1, 0])", "cannot broadcast"),
    ],
)
def test_a_condition_on_sizes_fails_at_the_call_with_its_line(statement, text):
    model = cgraph.compile_source(f"graph g(x: f32[N, 1, T]) -> (y) {{\n\n{statement} }}", seed=0, device="cpu")
    assert model(normal(6, 1, 6)).size
    with pytest.raises(cgraph.InputError, match=f"{text}.*T = 5\n.*:3:") as caught:
        model(normal(6, 1, 5))
    assert caught.value.line == 3


@pytest.mark.parametrize("call", [lambda m: m.dump("ast"), lambda m: m.dump("cuda", X=1), lambda m: m.explain(N=-1)])
def test_wrong_stages_and_dimensions(call):
    with pytest.raises(cgraph.InputError):
        call(cgraph.compile_source(PAIR, device="cpu"))


def test_explain_describes_each_kernel(device):
    report = cgraph.compile(EXAMPLES / "keyword.cgraph", precision="f16", device=device).explain(N=2, T=10)
    first = report.split("\n\n")[1]
    assert first.startswith("kernel 0: conv1d + softplus  (line 4)")
    assert "f16[2, 80, 10], f16[128, 80, 5], f16[128] -> f16[2, 128, 10]" in first and "110,976" in first
    assert ("chosen on the GPU" in first) == (device == "cpu")


LAYER = ("x: f32[T, 1, 2]", 'gru(x, 1, bias=false, name="r")')
WEIGHTS = {"r.weight_ih_l0": normal(3, 2), "r.weight_hh_l0": normal(3, 1)}


@pytest.mark.parametrize(
    "call",
    [
        "linear(x, 2)",
        "batch_norm(x)",
        "prelu(x)",
        "x  weight w: f32[2]  y = y * w",
        "x |> linear(2, init=ones) |> prelu",
    ],
)
def test_forgotten_weights_give_no_result(call, device, tmp_path):
    model, x = one_line("x: f32[T, 2]", call, seed=None, device=device), normal(3, 2)
    assert model.explain(T=3) and model.draw("dot") and model.profile(x) and model.dump("cuda")
    dumped = cgraph.compile_source(model.dump("parsed"), device=device)
    for each in (model, pickle.loads(pickle.dumps(model)), dumped):
        for use in (
            lambda m: m(x),
            lambda m: m.stream("T"),
            lambda m: m.fetch("y", x),
            lambda m: m.compare(x),
            lambda m: m.save(tmp_path / "m.safetensors"),
            lambda m: m.weights,
        ):
            with pytest.raises(cgraph.WeightError, match=r"no weights.*`weights=`.*`seed=0`"):
                use(each)
    assert not [*tmp_path.iterdir()]
    seeded, again = (cgraph.compile_source(m.source, seed=0, device=device) for m in (model, dumped))
    assert np.array_equal(seeded(x), again(x))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("linear(x, 1, init=ones)", [-2]),
        ("prelu(x, init=0.5)", [-2, 1]),
        ("batch_norm(x, eps=0.0, init=ones)", [-3, 2]),
    ],
)
def test_a_layer_with_its_own_init_needs_no_seed(call, expected):
    model = one_line("x: f32[1, 2]", call, seed=None)
    for each in (model, pickle.loads(pickle.dumps(model)), cgraph.compile_source(model.dump("parsed"), device="cpu")):
        assert each([[-4, 1]]).tolist() == [expected]


def test_weights_come_from_mappings_and_files(tmp_path):
    rounded = {name: array.astype(ml_dtypes.bfloat16) for name, array in WEIGHTS.items()}
    wide = {name: array.astype(np.float64) for name, array in rounded.items()}
    np.savez(tmp_path / "w.npz", **wide)
    safetensors.numpy.save_file(rounded, tmp_path / "w.safetensors")
    as_cell = {name.removesuffix("_l0"): torch.tensor(array).bfloat16() for name, array in wide.items()}
    extras = wide | {"other.weight": 1, "r.num_batches_tracked": 1}
    for weights in (tmp_path / "w.npz", str(tmp_path / "w.safetensors"), as_cell, extras):
        loaded = one_line(*LAYER, weights=weights).weights
        assert loaded.keys() == wide.keys() and all(np.array_equal(loaded[name], wide[name]) for name in wide)


def test_a_model_owns_its_weights():
    given = {name: array.copy() for name, array in WEIGHTS.items()}
    model = one_line(*LAYER, weights=given)
    given["r.weight_ih_l0"][:] = 0
    assert model.weights["r.weight_ih_l0"].all() and not model.weights["r.weight_ih_l0"].flags.writeable


def test_every_problem_with_the_weights_is_reported():
    weights = {"r.weight_ih_l0": normal(2, 3), "r.weight_hh_10": normal(3, 1), "r.weight_ih_l0_reverse": 0}
    with pytest.raises(cgraph.WeightError) as caught:
        one_line(*LAYER, weights=weights)
    for text in ("shape [3, 2], found [2, 3]", "did you mean `r.weight_hh_10`", "`r.weight_ih_l0_reverse` is not used"):
        assert text in str(caught.value)


def test_a_weight_that_overflows_its_type_is_refused():
    with pytest.raises(cgraph.WeightError, match="too large for f16"):
        one_line(*LAYER, weights=WEIGHTS | {"r.weight_hh_l0": np.full((3, 1), 1e6)}, precision="f16")


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "w.pt", "gone/w.npz", "gone/w.safetensors"])
def test_unreadable_weights(name, tmp_path):
    (tmp_path / name.split("/")[-1]).write_bytes(b"not weights")
    with pytest.raises(cgraph.WeightError, match="cannot read"):
        one_line(*LAYER, weights=tmp_path / name)


def test_an_unknown_device():
    with pytest.raises(cgraph.DeviceError, match="'gpu'"):
        one_line(*LAYER, device="gpu")


@pytest.mark.skipif(libraries.gpu_present(), reason="there is a GPU")
@pytest.mark.filterwarnings("error")
def test_without_a_gpu_auto_is_the_cpu_and_cuda_fails():
    assert one_line(*LAYER, device="auto").device == "cpu"
    with pytest.raises(cgraph.DeviceError, match="no NVIDIA"):
        one_line(*LAYER, device="cuda")


def test_auto_warns_when_the_gpu_cannot_be_used(monkeypatch):
    monkeypatch.setattr(libraries, "gpu_present", lambda: True)
    monkeypatch.setattr(libraries, "essentials", libraries.essentials.__wrapped__)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(RuntimeWarning, match=r"running on the CPU.*pip install"):
        assert one_line(*LAYER, device="auto").device == "cpu"


def test_compiling_and_dumping_import_no_gpu_library_or_framework():
    script = f"""
import sys, cgraph
model = cgraph.compile({str(EXAMPLES / "keyword.cgraph")!r}, device="cpu")
[model.dump(stage) for stage in ("kernels", "cudnn", "cuda")], model.explain()
assert not {{"cupy", "cudnn", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_plain_program_loads_nothing_that_only_others_need():
    unneeded = {"charset_normalizer", "networkx", "cgraph.compiler.lengths.derive", "cgraph.runtime.reports"}
    script = f"""
import sys, numpy, cgraph
cgraph.compile({str(EXAMPLES / "keyword.cgraph")!r}, seed=0, device="cpu")(numpy.zeros((1, 80, 9), "f"))
assert not (loaded := {unneeded} & set(sys.modules)), loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_forgotten_affine_is_an_error():
    with pytest.raises(cgraph.WeightError, match=r"`n\.weight` is not used"):
        one_line("x: f32[1, 2, 3]", 'instance_norm(x, name="n")', weights={"n.weight": np.ones(2)})


def test_odd_arguments_give_cgraph_errors(tmp_path):
    np.savez_compressed(tmp_path / "w.npz", **{name: np.zeros(999) for name in WEIGHTS})
    data = (tmp_path / "w.npz").read_bytes()
    (tmp_path / "w.npz").write_bytes(data[:68] + b"\xff" * 9 + data[77:])
    for attempt in [
        lambda: cgraph.compile(None),
        lambda: cgraph.compile_source(EXAMPLES),
        lambda: one_line(*LAYER, graph=["g"]),
        lambda: one_line(*LAYER, workspace_limit=-1),
        lambda: one_line(*LAYER, weights=tmp_path / "w.npz"),
        lambda: one_line(*LAYER, weights={name: torch.tensor(array).to_sparse() for name, array in WEIGHTS.items()}),
        lambda: one_line(*LAYER)(torch.zeros(1, 1, 2, device="meta")),
        lambda: one_line("x: f32[1]", "pad(x, [0, 2 ** 62])")([1]),
        lambda: one_line("x: f32[1]", "pad(x, [0, 2 ** 50])")([1]),
        lambda: one_line("x: f32[1]", "reshape(x, [1] * 70)"),
        lambda: one_line("x: f32[1]", "x weight w: i32[1], init=constant(1e30)"),
    ]:
        with pytest.raises(cgraph.Error):
            attempt()


def test_a_weight_of_the_wrong_type_is_not_taken_for_a_misspelt_one():
    weights = {f"fc.{i}.weight": np.ones((1, 1), np.int8) for i in range(2)}
    source = 'graph g(x: f32[1]) -> (y) { y = x |> for i in 0..2 { linear(1, bias=false, name="fc.{i}") } }'
    with pytest.raises(cgraph.WeightError, match="found int8") as caught:
        cgraph.compile_source(source, weights=weights, device="cpu")
    assert "did you mean" not in str(caught.value)

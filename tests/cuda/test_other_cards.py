"""Cards and cuDNN versions that the tests have not run on: their limits, their instructions, and the checks on them."""

from dataclasses import replace

import numpy as np
import pytest
from support import EXAMPLES, TOLERANCE, assert_close, command, normal, one_line
from support.cells import Layer

import cgraph
from cgraph.compiler.kernels.target import Device
from cgraph.runtime.caches import cache
from cgraph.runtime.caches.cache import BUILDS

pytestmark = pytest.mark.gpu

CARDS = {
    "T4": Device(75, 40, 65536),
    "A100": Device(80, 108, 166912),
    "RTX 3090": Device(86, 82, 101376),
    "L4": Device(89, 58, 101376),
    "RTX 4060": Device(89, 24, 101376),
}
EXAMPLE_INPUTS = {"keyword": (3, 80, 50), "ocr": (2, 1, 32, 90), "enhance": (2, 1, 12, 161), "ligru": (5, 40, 30)}
STRAYS = "its result strays from that of the plain generated kernel"


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr("cgraph.runtime.cuda.device.tested.novelty", lambda gpu: "it is new")


def ptx(source, architecture):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "cgraph.cu", [], [])
    nvrtc.compileProgram(program, ["--std=c++17", f"--gpu-architecture=compute_{architecture}"])
    return bytes(nvrtc.getPTX(program)) + b"\0"


@pytest.fixture(params=CARDS)
def as_card(request, monkeypatch, tmp_path, untested):
    """Options under which a model is lowered for another card's limits, and compiled to that card's PTX."""
    from cgraph.runtime.cuda.device import driver, nvrtc

    card, own = CARDS[request.param], driver.describe_device(0, cache.Cache(tmp_path / "own", "", 0))
    if any(getattr(card, limit) > getattr(own, limit) for limit in ("architecture", "multiprocessors", "shared_bytes")):
        pytest.skip(f"this card cannot stand in for the {request.param}")
    monkeypatch.setattr(driver, "_examine", lambda *_: card)
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda source, _: ptx(source, card.architecture))
    return {"device": "cuda", "cache_dir": tmp_path, "seed": 0}


@pytest.mark.parametrize(("name", "precision"), list(zip(EXAMPLE_INPUTS, ["bf16", "f16", None, None])))
def test_the_examples(name, precision, as_card):
    path, x = EXAMPLES / f"{name}.cgraph", normal(*EXAMPLE_INPUTS[name])
    model = cgraph.compile(path, precision=precision, **as_card)
    expected = cgraph.compile(path, weights=model.weights, precision="f64", device="cpu")(x)
    for _ in range(3):
        assert_close(model(x), expected, TOLERANCE[precision])
    assert STRAYS not in model.explain(**model._arguments([x], {})[1])


@pytest.mark.parametrize(
    ("name", "hidden", "batch", "precision"),
    [("lstm", 384, 70, "f16"), ("gru", 48, 300, None), ("lstm", 700, 3, "bf16")],
)
def test_recurrent_layers(name, hidden, batch, precision, as_card):
    layer = Layer(name, hidden, bidirectional=True)
    model, inputs = (
        layer.compile(precision=precision, device="cuda", cache_dir=as_card["cache_dir"]),
        layer.inputs(9, batch),
    )
    for result, expected in zip(model(*inputs), layer.expected(model, inputs), strict=True):
        assert_close(result, expected, TOLERANCE[precision])
    report = model.explain(T=9, N=batch)
    assert STRAYS not in report and ("resident in" in report) != ("there is no resident kernel" in report)


def faulty_epilogue(monkeypatch):
    from cgraph.compiler.ops.pointwise import FORMULAS

    monkeypatch.setattr("cgraph.compiler.lowering.contractions.tiled", lambda *_: None)
    monkeypatch.setitem(vars(FORMULAS["tanh"]), "cudnn", lambda input: input)
    return "x |> permute([1, 2, 0]) |> conv1d(32, 3) |> tanh", "cuDNN conv_fprop, fused"


def faulty_header(monkeypatch, file, right, wrong):
    from cgraph.compiler.kernels import headers

    usual = headers.header
    assert right in usual(file)
    monkeypatch.setattr(headers, "header", lambda name: usual(name).replace(right, wrong))


def faulty_tiles(monkeypatch):
    faulty_header(monkeypatch, "tiled/tiled", "if (done + ahead < chunks)", "if (done + ahead + 1 < chunks)")
    return "x |> permute([1, 2, 0]) |> conv1d(8, 5)", "tiled kernel"


def faulty_recurrence(monkeypatch):
    faulty_header(monkeypatch, "resident/products", "[k / 4][k % 4] = sum;", "[k / 4][k % 4] = -sum;")
    faulty_header(monkeypatch, "resident/lanes", "+ weight * operand;", "- weight * operand;")
    return "gru(x, 96)", "resident kernel with f16 operands"


@pytest.mark.parametrize("plant", [faulty_epilogue, faulty_tiles, faulty_recurrence])
def test_a_kernel_that_strays_is_passed_over_and_the_verdict_kept(plant, monkeypatch, tmp_path, request):
    (call, title), x = plant(monkeypatch), normal(40, 4, 16)
    expected = one_line("x: f32[T, N, 16]", call, seed=0)(x)

    def model():
        return one_line("x: f32[T, N, 16]", call, seed=0, device="cuda", cache_dir=tmp_path)

    with monkeypatch.context() as trusting:
        trusting.setattr("cgraph.runtime.cuda.device.tested.novelty", lambda gpu: None)
        assert np.abs(model()(x) - expected).max() > 0.05
    request.getfixturevalue("untested")
    assert_close(model()(x), expected, TOLERANCE[None])
    for kind in cache._MEMORY.values():
        kind.clear()
    before, again = BUILDS.copy(), model()
    assert_close(again(x), expected, TOLERANCE[None])
    report = again.explain(T=40, N=4)
    assert (
        f"for {title}: {STRAYS}" in report
        and "checked    against the plain generated kernel, since it is new" in report
    )
    assert before == BUILDS


@pytest.mark.usefixtures("untested")
def test_a_forced_path_that_strays_is_an_error(monkeypatch, tmp_path):
    call, _ = faulty_recurrence(monkeypatch)
    model = one_line("x: f32[40, 4, 16]", call, seed=0, device="cuda", rnn="resident", cache_dir=tmp_path)
    with pytest.raises(cgraph.DeviceError, match=STRAYS):
        model(normal(40, 4, 16))


@pytest.mark.usefixtures("untested")
def test_a_layer_that_cudnn_refuses_runs_as_kernels_for_each_step(tmp_path):
    """The workspace limit stands for any reason, such as bf16 on a card without it."""
    layer = Layer("lstm", 2400)
    model, inputs = layer.compile(device="cuda", precision="bf16", workspace_limit=0), layer.inputs(3, 2)
    assert_close(model(*inputs).out, layer.expected(model, inputs)[0], TOLERANCE["bf16"])
    assert "runs as    kernels for each step" in model.explain(T=3, N=2)


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("epilogue", ["gt(0)", "log", "mul(9) |> floor", "pow(-1)", "mul(5) |> exp"])
def test_magnified_rounding_is_no_fault(epilogue, precision, tmp_path):
    options = {"seed": 0, "device": "cuda", "precision": precision, "cache_dir": tmp_path}
    report = one_line("x: f32[8, 32, 300]", f"x |> conv1d(32, 3) |> {epilogue}", **options).explain()
    assert "checked" in report and STRAYS not in report


@pytest.mark.usefixtures("untested")
def test_the_doctor_says_that_kernels_are_checked():
    result = command("doctor")
    assert result.exit_code == 0 and "it is new, so each fast kernel is checked" in result.output


@pytest.mark.parametrize(("major", "reason"), [(7, "too old"), (99, "too new for NVRTC")])
def test_an_unusable_card_is_named_and_auto_takes_the_cpu(major, reason, monkeypatch):
    import cupy

    usual = cupy.cuda.runtime.getDeviceProperties
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", lambda gpu: usual(gpu) | {"major": major, "minor": 0})
    with pytest.raises(cgraph.DeviceError, match=f"sm_{major}0.* is {reason}"):
        one_line("x: f32[2]", "x + 1", device="cuda")
    with pytest.warns(RuntimeWarning, match=reason):
        assert one_line("x: f32[2]", "x + 1", device="auto").device == "cpu"
    assert reason in command("doctor").output


def with_cell(step, inputs="x: f32[9, 2, 16]", arguments="x", **options):
    source = (
        f"cell c({arguments}) -> (h) {{ state h: [16]  h = {step} }} graph g({inputs}) -> (y) {{ y = c({arguments}) }}"
    )
    return cgraph.compile_source(source, seed=0, **options)


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize(("front", "reason"), [("log(x)", STRAYS), ("log(x - 50)", "cannot be checked")])
def test_nan_hides_no_fault(front, reason, monkeypatch, tmp_path):
    faulty_recurrence(monkeypatch)
    step, x = f"tanh(linear(h, 16) + linear({front}, 16))", 60 + normal(9, 2, 16)
    model = with_cell(step, device="cuda", cache_dir=tmp_path)
    assert_close(model(x), with_cell(step, device="cpu")(x), TOLERANCE["f32"])
    assert reason in model.explain()


@pytest.mark.usefixtures("untested")
def test_a_cell_that_reads_by_index_is_checked_and_tuned(tmp_path):
    cell = "tanh(x + linear(h, 16) + embedding(i, 3, 16))", "x: f32[9, 2, 16], i: i32[2]", "x, i"
    model, x = with_cell(*cell, device="cuda", cache_dir=tmp_path), normal(9, 2, 16)
    assert_close(model(x, [2, 1]), with_cell(*cell, device="cpu")(x, [2, 1]), TOLERANCE["f32"])
    assert "wrong" not in model.tune() and "runs as    resident kernel" in model.explain()
    with pytest.raises(cgraph.InputError, match="found 3"):
        model(x, [0, 3])


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize("options", ["2", "2, reverse=true", "1, bidirectional=true"])
def test_a_long_sequence_with_lengths_passes_its_check(options, tmp_path):
    source = f"graph g(x: f16[T, 3, 8], n: i32[3]) -> (y, h) {{ y, h = gru(x, 8, {options}, lengths=n) }}"
    model = cgraph.compile_source(source, seed=0, device="cuda", cache_dir=tmp_path)
    assert "checked" in (report := model.explain(T=3000)) and STRAYS not in report


def test_a_cudnn_plan_that_fails_to_launch_takes_the_next_alternative(monkeypatch, without_tiled):
    from cgraph.runtime.cuda.plans.graphs import GraphPlan

    def without_operands(plan, at):
        usual(plan, replace(at, base=lambda buffer: 0))

    usual, call, x = GraphPlan.launch, "x |> conv1d(8, 3) |> tanh", normal(2, 8, 30)
    monkeypatch.setattr(GraphPlan, "launch", without_operands)
    result = one_line("x: f32[2, 8, 30]", call, device="cuda", precision="f32")(x)
    assert_close(result, one_line("x: f32[2, 8, 30]", call)(x), TOLERANCE["f32"])

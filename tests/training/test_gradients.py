"""Every operation's gradient, and those of random programs, agree with PyTorch's in float64."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import Phase, reject
from support import TOLERANCE, assert_close, normal, one_line, search, several
from support.case_drawing import cases
from support.gradients import (
    LOOSER,
    Autograd,
    assert_same_gradients,
    assert_slope_agrees,
    cotangents_for,
    from_dump,
    gradient_program,
    gradients_of,
)
from support.host_kernels import needs_compiler, with_generated_gradients
from support.noisy_program import Unfit, asking_pytorch
from support.random_cases import FILTER_GRADIENTS
from support.random_programs import programs

import cgraph
from cgraph.compiler.gradients import rules  # noqa: F401
from cgraph.compiler.gradients.pullback import rule_for
from cgraph.compiler.gradients.rules.pointwise import DERIVATIVES
from cgraph.compiler.ir.graph import Op
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.ops.pointwise import FORMULAS, Domain

pytestmark = pytest.mark.filterwarnings("ignore::cgraph.grammar.diagnostics.ProgramWarning")


def kinds_of(base):
    for kind in base.__subclasses__():
        yield from (kind, *kinds_of(kind))


def test_every_operation_on_floats_has_a_rule():
    kinds = {kind for kind in kinds_of(Op) if not kind.__subclasses__() and kind.__module__.startswith("cgraph")}
    in_programs = {kind for kind in kinds if not re.search(r"\.kernels\.|\.unit_ops|\.splice", kind.__module__)}
    passing_no_float = {"Input", "Weight", "Full", "Arange", "Argsort", "LengthsOf"}
    rewritten_first = {"WithLengths", "TrainingBatchNorm", "Dropout", "Recurrent"}
    assert {kind.__name__ for kind in in_programs if not rule_for(kind)} == passing_no_float | rewritten_first
    floats = {name for name, each in FORMULAS.items() if not each.predicate and each.domain is not Domain.INTEGERS}
    assert DERIVATIVES.keys() == floats


def by_pytorch(case, inputs, cotangents):
    tensors = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in inputs]
    sources = {name: each for name, each in zip("abcd", tensors) if each.requires_grad} | case.parameters("l")
    with asking_pytorch():
        results = case.tracked([each.clone() for each in tensors])
        loss = sum((y * torch.tensor(g)).sum() for y, g in zip(results, cotangents) if g is not None)
        loss = loss + sum(each.sum() * 0 for each in sources.values())
        gradients = torch.autograd.grad(loss, [*sources.values()]) if sources else ()
    return {name: each.numpy() for name, each in zip(sources, gradients)}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation(operation, device):
    for case in cases(operation, 6 if device == "cpu" else 2, "gradients"):
        model, inputs, results = case.prepare("f64", device)
        cotangents = cotangents_for(results)
        found = gradients_of(model, inputs, cotangents)
        try:
            expected = by_pytorch(case, inputs, cotangents)
        except Unfit:  # it has no gradient of `//`, nor of a scatter that leaves some of its source out
            assert operation == "floor_divide" or operation.startswith("scatter"), case.source
            if operation == "floor_divide":
                assert not any(each.any() for each in found.values())
            else:
                assert_slope_agrees(
                    model,
                    [
                        each + np.random.default_rng(k).random(each.shape) if each.dtype.kind == "f" else each
                        for k, each in enumerate(inputs)
                    ],
                )
            continue
        assert_same_gradients(found, expected, LOOSER.get(operation, 1e-10), case.source)
        if found:
            assert_same_gradients(dict(zip(found, from_dump(model, inputs, cotangents))), found, 1e-7, case.source)


@needs_compiler
@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_operation_on_the_host(operation, tmp_path):
    for case in cases(operation, 1, "gradients on the host"):
        model, inputs, _ = case.prepare("f64", "cpu")
        expected = gradients_of(model, inputs)
        found = gradients_of(with_generated_gradients(case.prepare("f32", "cpu")[0], tmp_path), inputs)
        assert_same_gradients(found, expected, LOOSER.get(operation, 0) + 5 * TOLERANCE["f32"], case.source)


ZEROS = np.array([[2, 0, 3, 0, 5], [0, 1, 2, 3, 4], [1, 2, 3, 4, 0], [2, 2, -1, 2, -1.0]])
PLACES = torch.tensor([[0, 0, 1, 1, 3]] * 4)
AT_KINKS = {
    "relu(x)": torch.relu,
    "abs(x)": torch.abs,
    "leaky_relu(x)": torch.nn.functional.leaky_relu,
    "clamp(x, 0, 3)": lambda x: x.clamp(0, 3),
    "maximum(x, flip(x, 1))": lambda x: x.maximum(x.flip(1)),
    "pow(x, 0)": lambda x: x**0,
    "pow(abs(x), flip(abs(x), 1) + 1)": lambda x: x.abs() ** (x.abs().flip(1) + 1),
    "amax(x, 1)": lambda x: x.amax(1),
    "max_pool1d(x, 3, 1, 1)": lambda x: torch.max_pool1d(x, 3, 1, 1),
    "max_pool1d(x, 2)": lambda x: torch.max_pool1d(x, 2),
    "max_pool2d(unsqueeze(x, 0), 4, 1, 2)": lambda x: torch.max_pool2d(x[None], 4, 1, 2),
    "x |> cummax(1)": lambda x: x.cummax(1)[0],
    "cumprod(x, 1)": lambda x: x.cumprod(1),
    "prod(x, 1)": lambda x: x.prod(1),
    "norm(x * (x < 0), dim=1)": lambda x: (x * (x < 0)).norm(dim=1),
    "hypot(x, x * 2)": lambda x: torch.complex(x, x * 2).abs(),
    "atan2(x * 2, x * x)": lambda x: torch.complex(x * x, x * 2).angle(),
    'scatter_reduce(x, 1, i, flip(x, 0), "prod")': lambda x: x.scatter_reduce(1, PLACES, x.flip(0), "prod"),
    'scatter_reduce(x, 1, i, flip(x, 0), "amax")': lambda x: x.scatter_reduce(1, PLACES, x.flip(0), "amax"),
}


@pytest.mark.parametrize("call", AT_KINKS)
def test_zeros_and_ties_get_what_pytorch_gives_them(call, device):
    model, x = one_line("x: f64[4, 5], i: i64[4, 5]", call, device=device), torch.tensor(ZEROS, requires_grad=True)
    y = AT_KINKS[call](x)
    (cotangent,) = cotangents_for(y)
    y.backward(torch.tensor(cotangent).double())
    assert_same_gradients(gradients_of(model, [ZEROS, PLACES.numpy()], [cotangent]), {"x": x.grad.numpy()}, 1e-12)


@pytest.mark.parametrize("kernel", [2, 3, 4])
def test_a_window_of_minus_infinity_or_nan_gives_its_gradient_to_an_element(kernel, device):
    model = one_line("x: f64[2, 1, H, W]", f"max_pool2d(x, {kernel}, 2, 1)", device=device)
    x = torch.tensor(normal(2, 1, 6, 7)).double()
    x[0], x[1, 0, 3, 4] = -np.inf, np.nan
    y = torch.max_pool2d(x.requires_grad_(), kernel, 2, 1)
    y.backward(torch.tensor(cotangents_for(y)[0]).double())
    assert_same_gradients(gradients_of(model, [x.detach().numpy()]), {"x": x.grad.numpy()}, 1e-12)


def test_of_several_values_for_one_place_only_the_last_has_a_gradient(device):
    model = one_line("x: f32[3], i: i64[4], v: f32[4]", "scatter(x, 0, i, v)", device=device)
    found = gradients_of(model, [np.zeros(3), [2, 0, 2, -1], np.ones(4)], [np.array([1.0, 2, 3])])
    assert found["x"].tolist() == [0, 2, 0] and found["v"].tolist() == [0, 1, 0, 3]


def compiled(program, **options):
    options = {"weights": program.weights, "precision": program.precision, "device": "cpu"} | options
    return cgraph.compile_source(program.source, **options)


def autograd(program):
    """PyTorch gives a share to each of several values for one place, though only the last is in the result."""
    if re.search(r"scatter\(|index_copy|index_put|put_along_dim|max_unpool", program.source):
        reject()
    try:
        return Autograd(program)
    except Unfit:
        reject()


@pytest.mark.rounds(2)
def test_random_programs_and_their_dumps(round):
    def check(program):
        reference, model = autograd(program), compiled(program)
        reference.check(found := gradients_of(model, program.arrays, reference.cotangents))
        dumped = from_dump(model, program.arrays, reference.cotangents)
        reference.check({name: each.astype(float) for name, each in zip(found, dumped, strict=True)}, "from the dump")

    search(check, 30, f"gradients {round}", programs())


@needs_compiler
@pytest.mark.rounds(1)
def test_random_programs_on_the_host(round, tmp_path):
    def check(program):
        reference, model = autograd(program), with_generated_gradients(compiled(program), tmp_path, best=round % 2)
        reference.check(gradients_of(model, program.arrays, reference.cotangents))

    search(check, 8, f"gradients on the host {round}", programs())


@needs_compiler
@pytest.mark.rounds(1)
def test_random_modules_on_the_host(round, tmp_path):
    def check(program):
        reference, model = autograd(program), with_generated_gradients(compiled(program), tmp_path, best=round % 2)
        inputs = {
            name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in zip(model.inputs, program.arrays)
        }
        module = model.to_torch().eval()
        try:
            pairs = zip(several(module(**inputs)), reference.cotangents)
        except cgraph.CompileError as error:
            assert "which training may change" in str(error)
            reject()
        if terms := [(y.double() * torch.tensor(g)).sum() for y, g in pairs if g is not None and y.requires_grad]:
            sum(terms).backward()
        sources = inputs | dict(module.named_parameters())
        found = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in sources.items()}
        reference.check({name: each.double().numpy() for name, each in found.items()})

    search(check, 8, f"modules on the host {round}", programs())


@pytest.mark.gpu
@pytest.mark.rounds(7)
def test_random_programs_on_a_gpu(round):
    def check(program):
        reference, model = autograd(program), compiled(program, device="cuda")
        for run in ("launched", "captured"):
            reference.check(gradients_of(model, program.arrays, reference.cotangents), run)

    search(check, 10, f"gradients on a gpu {round}", programs(), phases=[Phase.generate])


@pytest.mark.parametrize("call", ["conv2d(x, 4, [7, 5], [2, 1], 3)", "conv_transpose2d(x, 4, [9, 3], 2, groups=2)"])
@needs_compiler
def test_a_large_filter_gets_its_gradient_in_parts(call, device, tmp_path):
    model, x = one_line("x: f64[N, 2, H, W]", call, device=device), normal(2, 2, 9, 8).astype(float)
    assert re.search(r"unfolded input: .*(linear|matmul).*(linear|matmul)", gradient_program(model).dump("kernels"))
    expected = assert_slope_agrees(model, [x])
    generated = with_generated_gradients(one_line("x: f64[N, 2, H, W]", call), tmp_path)
    assert_same_gradients(gradients_of(generated, [x]), expected, 1e-10)


@pytest.mark.parametrize("length", [2, "L"])
def test_a_transposed_convolution_may_give_only_output_padding(length):
    model = one_line(f"x: f64[N, 4, {length}]", "conv_transpose1d(x, 1, 1, 1, [[2, 0]], 1, dilation=3)")
    expected = assert_slope_agrees(model, inputs := [normal(2, 4, 2).astype(float)])
    assert_same_gradients(
        dict(zip(expected, from_dump(model, inputs, cotangents_for(model(*inputs))))), expected, 1e-10
    )


@pytest.mark.parametrize("operation", FILTER_GRADIENTS)
def test_both_ways_to_a_filter_s_gradient_fill_one_buffer(operation):
    for case in cases(operation, 6, "buffers"):
        kernel = cgraph.compile_source(case.source, precision="f16", device="cpu", kernels="cudnn")._program.kernels[0]
        assert [each.last_resort for each in kernel.alternatives] == [False, True]
        attributes = dict(kernel.alternatives[0].lead.operations[0].attributes)
        assert attributes["pre_padding"] == attributes["post_padding"], "cuDNN is wrong otherwise"
        assert math.prod(kernel.outputs[0].shape) == kernel.outputs[0].buffer.elements, case.source


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("name", ["relu_backward", "softplus_backward"])
def test_cudnn_fuses_an_activation_s_gradient_and_keeps_its_extremes(name, precision):
    call, inputs = (
        f"conv_transpose2d(g, 64, 3, 1, 1, bias=false) |> {name}(x)",
        "g: f32[N, 64, 8, 8], x: f32[N, 64, 8, 8]",
    )
    g, x = normal(4, 64, 8, 8), normal(4, 64, 8, 8, seed=1).round(1)
    x[0, 0, 0], x[1], g[2, 0, 4, 4] = [0, np.nan, np.inf, -np.inf, 100, -100, 1000, -1000], -9, np.nan
    model = one_line(inputs, call, precision=precision, device="cuda", kernels="cudnn")
    found, expected = model(g, x).astype(float), one_line(inputs, call, precision="f64")(g, x)
    assert f"conv_dgrad > {name}" in model.explain(N=4).partition("runs as")[2].splitlines()[0]
    assert np.array_equal(np.isnan(found), np.isnan(expected)), (found[0, 0, 0], expected[0, 0, 0])
    for row in range(4):
        assert_close(*(np.nan_to_num(each[row]) for each in (found, expected)), TOLERANCE[precision])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "bf16", None, "f32", "f64"])
@pytest.mark.parametrize("operation", FILTER_GRADIENTS)
def test_cudnn_gives_the_gradient_of_filters(operation, precision):
    for case in cases(operation, 12, f"wgrad {precision}"):
        _, inputs, (expected,) = case.prepare(precision, "cpu")
        model = cgraph.compile_source(case.source, precision=precision, device="cuda", kernels="cudnn")
        assert model._program.kernels[0].alternatives[0].title == "cuDNN conv_wgrad"
        assert_close(model(*inputs), expected, TOLERANCE[precision], case.source)

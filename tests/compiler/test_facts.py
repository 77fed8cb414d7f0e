"""Each element type, operation and kind of step states its facts in one place. None is missing, and each is true."""

import itertools
import json
import re

import numpy as np
import onnx
import pytest
import torch
from support import EXAMPLES, one_line, random_cases  # noqa: F401 (it registers the generators)
from support.case_drawing import cases
from support.cells import Layer
from support.host_kernels import needs_compiler, run_generated
from support.steps import PROGRAMS

import cgraph
from cgraph.compiler.ir.effects import Effect
from cgraph.compiler.ir.graph import Input, Weight
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.kernels.headers import header
from cgraph.compiler.kernels.program import Kernel, Loop
from cgraph.compiler.kernels.step import CudnnStep, GeneratedStep, Step
from cgraph.compiler.kernels.target import Target
from cgraph.compiler.kernels.views import Buffer
from cgraph.compiler.library import OPERATIONS
from cgraph.compiler.lowering.context import Lowerable
from cgraph.compiler.ops.pointwise import FORMULAS, Bounds, Domain

FLOATS = np.array([-3e4, -50, -2.5, -1, -1e-3, 0, 1e-3, 0.5, 1, 3, 50, 3e4])


@pytest.mark.parametrize("dtype", DType)
def test_an_element_type_has_true_facts(dtype):
    facts, other = dtype.facts, getattr(torch, dtype.numpy_name)
    assert dtype.bytes == dtype.numpy.itemsize == other.itemsize and dtype.is_float == other.is_floating_point
    assert dtype.is_integer == (dtype.numpy.kind in "iu")
    assert onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(facts.onnx_name)) == dtype.numpy
    assert dtype.c_type.isidentifier(), "generated code casts as `type(value)`"
    assert re.search(rf"[:|]{dtype}[|)]", (EXAMPLES.parent / "editors/vscode/cgraph.tmLanguage.json").read_text())
    assert dtype.compute_type.facts.kind == facts.kind and dtype.compute_type.bytes >= dtype.bytes
    if dtype.is_float:
        assert facts.cudnn_name and facts.cudnn_code is not None
        assert torch.finfo(other).eps < facts.error_bound < 0.1
        assert torch.finfo(other).eps < 2.0**-facts.agreeing_bits < 0.1
    assert one_line(f"x: {dtype}[1]", "sigmoid(x)")(np.zeros(1, dtype.numpy)) == 0.5


@needs_compiler
@pytest.mark.parametrize("dtype", DType)
def test_generated_kernels_can_read_and_write_an_element_type(dtype, tmp_path):
    x = np.array([0, 1, 1]).astype(dtype.numpy)
    (result,) = run_generated(one_line(f"x: {dtype}[3]", f"cast(flip(x, [0]) * 1 > 0, {dtype})"), [x], tmp_path)
    assert np.array_equal(result, x[::-1])


def on_a_grid(formula, points):
    """Every choice of `points` for the tensors of a formula, and its result for each."""
    names = [name for name, each in formula.signature.parameters.items() if each.annotation in (Array, Array | None)]
    operands = np.array(list(itertools.product(points, repeat=len(names)))).T
    with np.errstate(all="ignore"):
        return operands, np.asarray(formula.numpy(**dict(zip(names, operands))), float)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_pointwise_operation_has_true_facts(name):
    formula = FORMULAS[name]
    assert formula.effect, "say what it does to the size of its operands, with `effect=`"
    assert OPERATIONS[name].summary, "its docstring is its line in the manual"
    points = {Domain.BOOLEANS: [False, True], Domain.INTEGERS: range(-5, 6)}.get(formula.domain, FLOATS)
    operands, results = on_a_grid(formula, points)
    sizes = np.abs(operands.astype(float))
    if formula.effect is Effect.BOUNDS:
        assert np.all(np.abs(results) <= 1)
    elif formula.effect is Effect.PICKS:
        assert np.all((np.abs(results) == sizes).any(0) | (results == 0))
    elif formula.effect is Effect.BLENDS:
        assert np.all(np.abs(results) <= 2 * sizes.max(0) + 1)
    if formula.effect is not Effect.MAGNIFIES and not formula.predicate and len(operands) == 1:
        steps = np.diff(on_a_grid(formula, np.arange(-4, 4, 1e-3))[1])
        assert np.abs(steps).max() < 0.1, "it jumps, or has a pole, and so magnifies rounding"
    if formula.domain is Domain.FLOATS and len(operands) == 1:
        tiny, tinier = on_a_grid(formula, [1e-10, 1e-20])[1]
        assert formula.logarithm or not 0.1 < abs(tiny - tinier) < 1000, "say `logarithm=True`"
    if formula.bounds in (Bounds.MONOTONIC, Bounds.SELECTED) and name != "where":  # a condition is 0 or 1
        for low, high in itertools.combinations(range(-3, 4), 2):
            within, corners = on_a_grid(formula, range(low, high + 1))[1], on_a_grid(formula, [low, high])[1]
            assert (within.min(), within.max()) == (corners.min(), corners.max())


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_lowers_and_names_its_arguments(operation):
    for case in cases(operation, 2, "facts"):
        model = case.prepare(None, "cpu")[0]
        assert all(isinstance(node.op, Lowerable | Input | Weight) for node in model._optimized)
        for _, node in model.ir.nodes(data=True):
            if function := OPERATIONS.get(node["op"]):
                assert node["arguments"] and node["arguments"].keys() <= {
                    *function.signature.parameters,
                    *function.aliases,
                }


def kinds_of_step(base=Step):
    for each in base.__subclasses__():
        yield from kinds_of_step(each) if each in (CudnnStep, GeneratedStep) else [each]


@pytest.fixture(scope="module")
def steps():
    """Those of the examples and of a linear recurrence, at any depth."""

    def walk(steps):
        for step in steps:
            yield step
            if isinstance(step, Kernel | Loop):
                nested = step.body if isinstance(step, Loop) else step.alternatives
                yield from walk(leaves(nested, Step))

    models = [cgraph.compile(path, device="cpu") for path in EXAMPLES.glob("*.cgraph")]
    models.append(PROGRAMS["memory"].compile())
    return [step for model in models for step in walk(model._program.kernels)]


@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "lengths": True}, {"layers": 2}])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_cudnn_is_given_every_state_of_a_layer(name, options):
    """Only a GPU could show it by the results."""
    program = Layer(name, 8, initial=True, **options).compile(rnn="cudnn")._program
    for kernel in program.kernels:
        for alternative in kernel.alternatives:
            views = (view for view in (*kernel.inputs, *kernel.outputs) if not view.is_constant)
            assert {view.buffer for view in views} <= {*leaves(alternative, Buffer)}


def test_kinds_of_step_have_distinct_ids():
    ids = [each.kind for each in kinds_of_step()]
    assert len(set(ids)) == len(ids) and all(map(str.isidentifier, ids))


@pytest.mark.parametrize("kind", list(kinds_of_step()))
def test_a_kind_of_step_has_every_fact(kind, steps):
    """`tests/planner` checks that it has a planner, since that takes the CUDA libraries."""
    step = next((each for each in steps if isinstance(each, kind)), None)
    assert step, "no example has such a step"
    assert step.summary and isinstance(step.is_plain, bool)
    if isinstance(step, CudnnStep):
        assert step.title and json.dumps(step.call(), default=str) and list(step.cudnn_steps()) == [step]
    elif isinstance(step, GeneratedStep):
        name, source = step.function(Target())
        assert "__global__" in source and name in source and all(map(header, step.headers))
    else:
        assert step.inner

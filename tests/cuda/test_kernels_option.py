"""`kernels="cudnn"` gives cuDNN every convolution, product and built-in recurrent layer for which it has a plan."""

import json
import pickle
import re

import pytest
from support import EXAMPLES, TOLERANCE, assert_close, command, normal, one_line, several

import cgraph
from cgraph.compiler.ir.sizes import evaluate
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.program import Alternative

SHAPES = {
    "keyword": {"N": 2, "T": 60},
    "ocr": {"N": 2, "W": 64},
    "basecall": {"N": 2, "T": 300},
    "speech": {"N": 2, "T": 60},
    "enhance": {"N": 2, "T": 20},
}
SOFTPLUS = "x: f16[N, 3, 16, 16]", "conv2d(x, 8, 3) |> softplus"


def example(name, **options):
    return cgraph.compile(EXAMPLES / f"{name}.cgraph", **{"device": "cpu", "seed": 0, "kernels": "cudnn"} | options)


def paths(model):
    return [kernel.alternatives[0].lead.kind for kernel in model._program.kernels if kernel.multiply_adds != 0]


@pytest.mark.parametrize("precision", [None, "f16", "f32"])
@pytest.mark.parametrize("name", SHAPES)
def test_cudnn_comes_first_in_every_layer(name, precision):
    model = example(name, precision=precision)
    assert set(paths(model)) == {"cudnn_graph", "cudnn_rnn"}
    for kernel in (kernel for kernel in model._program.kernels if kernel.multiply_adds != 0):
        assert all(each.last_resort != each.calls_cudnn for each in kernel.alternatives)
    assert not any(each.last_resort for each in leaves(example(name, kernels="auto")._program, Alternative))


def test_convolution_bias_and_softplus_are_one_graph():
    model = one_line(*SOFTPLUS, kernels="cudnn")
    (call,) = json.loads(model.dump("cudnn"))
    kinds = [operation["kind"] for operation in call["operations"]]
    assert kinds[:2] == ["conv_fprop", "add"] and "softplus" in kinds
    assert paths(model) == ["cudnn_graph"] and paths(one_line(*SOFTPLUS)) == ["tiled"]


def test_what_cudnn_lacks_stays_ours():
    assert "resident" in paths(example("ligru"))
    assert paths(one_line("x: f32[N, 4, 4]", "matmul(x, x)", kernels="cudnn")) == ["generated"]


def test_reversed_layers_lie_as_they_do_on_the_forced_path():
    layer = "x: f16[T, N, 8]", "lstm(x, 8, 2, reverse=true) |> sum(0)"
    preferred, forced = (one_line(*layer, **options).explain() for options in ({"kernels": "cudnn"}, {"rnn": "cudnn"}))
    assert re.findall("runs as.*", preferred) == re.findall("runs as.*", forced)


def test_a_forced_path_holds_for_recurrent_layers():
    assert set(paths(example("keyword", rnn="resident"))) == {"cudnn_graph", "resident"}


def test_the_option_is_checked_pickled_and_taken_by_the_command():
    with pytest.raises(cgraph.CompileError, match="`kernels` must be one of `auto`"):
        one_line(*SOFTPLUS, kernels="cudn")
    assert paths(pickle.loads(pickle.dumps(one_line(*SOFTPLUS, kernels="cudnn")))) == ["cudnn_graph"]
    dump = command("dump", EXAMPLES / "keyword.cgraph", "--stage", "kernels", "--kernels", "cudnn").output
    assert dump == example("keyword").dump("kernels") != example("keyword", kernels="auto").dump("kernels")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "f16"])
@pytest.mark.parametrize("name", SHAPES)
def test_cudnn_runs_every_layer(name, precision):
    model, dims = example(name, device="cuda", precision=precision), SHAPES[name]
    inputs = [normal(*(evaluate(size, dims) for size in type.shape)) for type in model.inputs.values()]
    for result, expected in zip(several(model(*inputs)), several(example(name, precision="f64")(*inputs))):
        assert_close(result, expected, 4 * TOLERANCE[precision])
    choices = zip(model._program.kernels, model._backend.choices(dims))
    assert all(choice.alternative.calls_cudnn for kernel, choice in choices if kernel.multiply_adds != 0)


@pytest.mark.gpu
def test_tuning_keeps_to_cudnn_and_leaves_the_default_alone(tmp_path):
    models = {each: example("keyword", device="cuda", kernels=each, cache_dir=tmp_path) for each in ("auto", "cudnn")}
    before = models["auto"].explain(**SHAPES["keyword"])
    report = models["cudnn"].tune(**SHAPES["keyword"])
    assert "cuDNN" in report and "tiled" not in report and "resident" not in report
    assert example("keyword", device="cuda", kernels="auto", cache_dir=tmp_path).explain(**SHAPES["keyword"]) == before


@pytest.mark.gpu
def test_our_kernels_serve_where_cudnn_has_no_plan():
    layer, x = ("x: f16[T, 2, 32]", "lstm(x, 32)"), normal(9, 2, 32)
    model = one_line(*layer, kernels="cudnn", device="cuda", workspace_limit=0)
    assert_close(model(x), one_line(*layer)(x), 4 * TOLERANCE["f16"])
    explanation = model.explain(T=9)
    assert "runs as    resident" in explanation and "no plan    for cuDNN RNN" in explanation

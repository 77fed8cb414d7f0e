"""The kernels of a module, whose weights are inputs: on the host, and on a GPU."""

import math

import pytest
import torch
from support import TOLERANCE, normal
from support.gradients import assert_same_gradients, cotangents_for
from support.host_kernels import needs_compiler, with_generated_gradients
from support.random_networks import lively

from cgraph.compiler.gradients.derivative import Sources
from cgraph.compiler.gradients.training import Mode
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.cudnn_graph import CudnnGraph
from cgraph.compiler.kernels.tiled.step import Tiled
from cgraph.runtime.training.passes import Passes

# All are smooth, since rounding could move a value across a kink.
NETWORKS = {
    "images": """x |> conv2d(8, 3, padding=1) |> batch_norm |> elu |> avg_pool2d(2) |> conv2d(16, [3, 2]) |> glu(1)
      |> rearrange("n c h w -> w n (c h)") |> lstm(8, bidirectional=true) |> linear(5) |> log_softmax(-1)""",
    "a skip": """cat([x |> conv2d(8, [1, 3], [1, 2]) |> silu, x |> conv2d(8, [1, 3], [1, 2])], 1)
      |> conv_transpose2d(8, [2, 3], [1, 2]) |> slice(2, 0, -1) |> batch_norm |> softplus""",
    "groups": "x |> conv2d(16, 1) |> conv2d(16, 3, groups=16) |> batch_norm |> tanh |> conv2d(8, 2, 2, groups=2)",
    "a saved result": "x |> permute([0, 1, 3, 2]) |> linear(8) |> tanh |> unsqueeze(1)",
}


def network(name, **options):
    return lively(f"graph g(x: f32[N, 2, 8, W]) -> (y) {{ y = {NETWORKS[name]} }}", **options)


def step(model, x):
    """A module's gradients and buffers after one step in training."""
    module = model.to_torch()
    y = module(torch.tensor(x, device=model.device))
    y.backward(torch.tensor(cotangents_for(y)[0]).to(y))
    found = {name: each.grad for name, each in module.named_parameters()}, dict(module.named_buffers())
    return [{name: each.double().cpu().numpy() for name, each in part.items()} for part in found]


@pytest.mark.parametrize(
    "where", [pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("precision", ["f16", None, "bf16"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_agrees_with_one_in_f64(name, precision, where, tmp_path):
    x, model = normal(3, 2, 8, 11), network(name, precision=precision, device="cpu" if where == "host" else where)
    model = with_generated_gradients(model, tmp_path, best=True) if where == "host" else model
    for found, expected in zip(step(model, x), step(network(name, precision="f64"), x)):
        assert_same_gradients(found, expected, 4 * TOLERANCE[precision])


def programs(model, inputs=()):
    """Those of the forward and the backward pass."""
    sources = Sources(inputs, Sources.every(model._parsed).weights)
    graphs = Passes(model._parsed, model._backends, sources, Mode(training=True), live=True).graphs
    return [model._backends.lowered(each, trains=True) for each in (graphs.forward, graphs.backward(graphs.varying))]


SHARING = ["linear(x, 8) + z", "linear(cat([x, z], 0), 8)", "x |> lstm(8) |> slice(0, 0, -1)", "x", "full([2], 3.0)"]


@pytest.mark.parametrize("name", [*NETWORKS, *SHARING])
def test_both_passes_can_work_on_the_caller_s_arrays(name):
    source = f"graph g(x: f32[T, N, 8], z: f32[T, N, 8]) -> (y, w) {{ y = {name}  w = -z }}"
    model = network(name, precision="f16") if name in NETWORKS else lively(source, precision="f32")
    for program in programs(model, () if name in NETWORKS else ("x", "z")):
        ends = [*program.inputs, *program.outputs]
        assert len({view.buffer for view in ends}) == len(ends)
        assert all(math.prod(view.shape) == view.buffer.elements and not view.is_constant for view in ends)


def test_one_launch_converts_all_the_weights_and_convolutions_keep_their_kernels():
    model = network("a skip", precision="f16")
    for program in programs(model):
        weights = {
            view.buffer for view in program.inputs if view.rank == 4 and view.has_fixed_shape and view.shape[0] > 1
        }
        assert sum(any(view.buffer in weights for view in each.inputs) for each in program.kernels) == 1
        convolutions = [each for each in program.kernels if {"conv2d", "conv_transpose2d"} & {*each.operations}]
        assert convolutions and all(any(leaves(each, Tiled)) for each in convolutions)


def test_a_norm_s_input_is_saved_as_it_lies_and_summed_twice():
    source = "graph g(x: f32[N, 8, T]) -> (y) { y = x |> conv1d(8, 3, bias=false) |> batch_norm |> sum(2) }"
    forward, backward = programs(lively(source, precision="f16"))
    (convolution,) = (each for each in forward.kernels if "conv1d" in each.operations)
    assert convolution.outputs[0].buffer in [view.buffer for view in forward.outputs]
    assert sum("sum" in each.operations for each in backward.kernels) == 2
    assert all(view.dtype.is_half or view.has_fixed_shape for each in backward.kernels for view in each.outputs)


@pytest.mark.parametrize(("layer", "products"), [("lstm", 2), ("rnn", 2), ("gru", 3)])
def test_no_recurrent_product_is_done_again(layer, products):
    """Each matrix has a product for its gradient. A GRU does that of its input again, too."""
    _, backward = programs(lively(f"graph g(x: f32[T, N, 32]) -> (y) {{ y = {layer}(x, 32) }}", precision="f16"))
    assert sum("linear" in each.operations for each in backward.kernels) == products


@pytest.mark.parametrize(("activation", "first"), [("relu", "conv_dgrad > relu_backward"), ("softplus", "conv_dgrad")])
def test_cudnn_fuses_an_activation_s_gradient_where_that_is_faster(activation, first):
    layers = f"conv2d(64, 3) |> {activation} |> conv2d(64, 3)"
    _, backward = programs(lively(f"graph g(x: f32[N, 64, 8, W]) -> (y) {{ y = x |> {layers} }}", precision="f16"))
    graphs = {each.summary for kernel in backward.kernels for each in leaves(kernel.alternatives[0], CudnnGraph)}
    assert graphs == {first, "conv_wgrad"}


def test_a_linear_layer_s_gradients_transpose_nothing():
    _, backward = programs(
        lively("graph g(x: f32[N, 64]) -> (y) { y = x |> linear(64) |> linear(64) }", precision="f16")
    )
    products = [each.alternatives[0] for each in backward.kernels if "linear" in each.operations]
    assert [len(each.steps) for each in products] == [1, 1, 1]

"""Random nodes of ONNX's scatters, scans, sorts and samplers, in forms that PyTorch's exporters never write."""

import numpy as np
import pytest
from support import normal
from support.case_drawing import Draw
from support.onnx_models import OneNode, assert_same, by_runtime, imported, parsed

import cgraph

REDUCTIONS = ["none", "none", "add", "mul", "max", "min"]


def integers(d, shape, low, high):
    return np.array(d.ints(int(np.prod(shape)), low, high), np.int64).reshape(shape)


def scatter_nd(d):
    """Often its indices are a block, in which a column may be evenly spaced, backwards, constant or arbitrary."""
    shape, counts = d.ints(d.randint(1, 4), 3, 6), d.ints(d.randint(0, 3), 1, 3)

    def column(size):
        if not counts or d.random() < 0.2:
            return integers(d, [d.choice([1, count]) for count in counts], -size, size - 1)
        axis = d.randrange(len(counts))
        line = (d.randrange(size) + d.choice([0, 1, 1, 2, -1]) * np.arange(counts[axis])) % size - d.flag() * size
        return line.reshape([-1 if k == axis else 1 for k in range(len(counts))])

    indices = np.stack([np.broadcast_to(column(size), counts) for size in shape[: d.randint(1, len(shape))]], -1)
    updates = normal(*counts, *shape[indices.shape[-1] :], seed=1)
    fed = d.choice([(0, 2), (0, 2), (0, 1, 2)])
    return OneNode("ScatterND", [normal(*shape), indices, updates], {"reduction": d.choice(REDUCTIONS)}, fed=fed)


def scatter_elements(d):
    shape = d.ints(d.randint(1, 3), 2, 5)
    axis, counts = d.axis(shape), [d.choice([size, size, 1]) for size in shape]
    indices = integers(d, [d.choice([1, count]) for count in counts], -shape[axis], shape[axis] - 1)
    inputs = [normal(*shape), np.broadcast_to(indices, counts).copy(), normal(*counts, seed=1)]
    attributes = {"axis": axis, "reduction": d.choice(REDUCTIONS)}
    return OneNode("ScatterElements", inputs, attributes, fed=d.choice([(0, 2), (0, 1, 2)]))


def cumulative_sum(d):
    x = d.choice([normal(3, 4, 5), integers(d, [3, 4], -9, 9).astype(np.int32)])
    return OneNode("CumSum", [x, np.array(d.axis(x.shape))], {"exclusive": d.randint(0, 1), "reverse": d.randint(0, 1)})


def top_k(d):
    x, attributes = np.round(normal(4, 5, 6)), {"axis": d.randint(-3, 2), "largest": d.randint(0, 1)}
    return OneNode("TopK", [x, np.array([d.randint(1, 4)])], attributes, outputs=2)


def one_hot(d):
    inputs = [integers(d, [2, 3], -6, 6), np.array(4), np.array([-1, 3], np.float32)]
    return OneNode("OneHot", inputs, {"axis": d.randint(-3, 2)}, fed=d.choice([(0,), (0, 2)]))


def max_pool(d):
    axes = d.randint(1, 3)
    kernel = d.ints(axes, 2, 3)
    attributes = {"kernel_shape": kernel, "strides": d.ints(axes, 1, 3), "dilations": d.ints(axes, 1, 2)}
    attributes |= {"pads": d.choice([d.ints(2 * axes, 0, 1), [1] * 2 * axes]), "storage_order": d.randint(0, 1)}
    return OneNode("MaxPool", [np.round(normal(2, 3, *d.ints(axes, 5, 7)) * 2)], attributes, outputs=2)


def max_unpool(d):
    x, attributes = normal(2, 3, 4, 5), {"kernel_shape": d.ints(2, 2, 3), "strides": d.ints(2, 1, 2)}
    indices = np.array(d.sample(range(x.size), x.size)).reshape(x.shape)
    return OneNode("MaxUnpool", [x, indices], attributes, fed=(0, 1))


def grid_sample(d):
    axes = d.randint(2, 3)
    attributes = {"mode": d.choice(["linear", "nearest", *["cubic"] * (axes == 2)]), "align_corners": d.randint(0, 1)}
    attributes["padding_mode"] = d.choice(["zeros", "border", "reflection"])
    inputs = [normal(2, 3, *d.ints(axes, 2, 6)), normal(2, *d.ints(axes, 1, 4), axes, seed=1)]
    return OneNode("GridSample", inputs, attributes, 20, fed=(0, 1))


DRAWERS = [
    *[scatter_nd] * 5,
    *[scatter_elements] * 2,
    cumulative_sum,
    top_k,
    one_hot,
    max_pool,
    max_unpool,
    grid_sample,
]


@pytest.mark.rounds(1)
@pytest.mark.parametrize("number", range(len(DRAWERS)))
def test_random_nodes_agree_with_onnx_runtime(number, round, device):
    for seed in range(12):
        node = DRAWERS[number](d := Draw(f"{number} {round} {seed}"))
        node.dynamic = {(0, axis): f"d{axis}" for axis in range(node.inputs[0].ndim) if d.random() < 0.4}
        assert_same(imported(node.model, device=device)(*node.arrays), node.expected(), context=repr(node))


def test_a_slice_that_the_axis_is_too_short_for_is_an_error():
    text = "g (float[T] x, float[2] v) => (float[T] y) { y = ScatterND(x, places, v) }"
    model = imported(parsed(text, places=[[2], [4]]))
    assert model(np.zeros(5), [1, 2]).tolist() == [0, 0, 1, 0, 2]
    with pytest.raises(cgraph.InputError, match="an index of 4"):
        model(np.zeros(4), [1, 2])


def test_a_size_is_scaled_by_a_float_only_as_far_as_a_fraction_agrees():
    text = 'g (float[1, 1, T] x) => (float[1, 1, U] y) { y = Resize <mode = "linear"> (x, , scales) }'
    file = parsed(text, scales=np.float32([1, 1, 1.1]))
    model = imported(file)
    for length in (19, 10, 1000, 16_379):
        assert_same(model(x := normal(1, 1, length)), by_runtime(file, x), 1e-3)
    with pytest.raises(cgraph.InputError, match="rounding would decide"):
        model(np.zeros((1, 1, 1 << 22), np.float32))

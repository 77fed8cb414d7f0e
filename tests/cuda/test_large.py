"""Tensors of more than 2^31 elements, and sums of very many."""

import gc

import numpy as np
import pytest
from support import TOLERANCE, assert_close, normal, one_line
from support.host_kernels import needs_compiler, run_generated

import cgraph

ROW = (16, 4096)
ROWS, KINDS_OF_ROW = (1 << 15) + 3, 7  # an index that wraps round finds a row of another kind
BY_ROW = [
    "flip(x, [2]) * 2 + 1",
    "x |> conv1d(16, 3, padding=1) |> relu",
    'x |> conv1d(16, 3, padding="causal", algorithm="gemm")',
    "x |> conv1d(16, 3, groups=16) |> max_pool1d(2, 1)",
    "x |> conv_transpose1d(8, 2, stride=2)",
    "x |> permute([0, 2, 1]) |> linear(16) |> softmax(2)",
    "cat([x, x], 1) |> group_norm(4) |> mean(2)",
    'x |> rearrange("n c (t k) -> n t (c k)", k=8) |> gru(128, batch_first=true)',
]


@pytest.fixture
def cupy():
    import cupy

    if cupy.cuda.runtime.memGetInfo()[1] < 64 << 30:
        pytest.skip("it needs a card of 64 GiB")
    yield cupy
    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu
def test_every_row_of_a_huge_batch(cupy):
    """They take turns, since the card could not hold them together."""
    kinds = normal(KINDS_OF_ROW, *ROW).astype(np.float16)
    x = cupy.asarray(kinds)[cupy.arange(ROWS) % KINDS_OF_ROW]
    assert x.size > 1 << 31
    for call in BY_ROW:
        model = one_line(f"x: f16[N, {ROW[0]}, {ROW[1]}]", call, device="cuda")
        expected, y = one_line(f"x: f32{[*kinds.shape]}", call, weights=model.weights)(kinds), model(x)
        for kind, row in enumerate(expected):
            for extreme in (y[kind::KINDS_OF_ROW].min(0), y[kind::KINDS_OF_ROW].max(0)):
                assert_close(extreme.get(), row, TOLERANCE["f16"], call)
        del model, y
        gc.collect()


@pytest.mark.gpu
def test_one_huge_axis(cupy):
    x = cupy.zeros((1 << 31) + 5, np.float16)
    x[-2] = 3
    y = one_line("x: f16[T]", "pad(x, [1, 0], value=1) * 2", device="cuda")(x)
    assert y[:2].tolist() == [2, 0] and y[-3:].tolist() == [0, 6, 0] and not y[1:-2].any()
    del y
    assert one_line("x: f16[T]", "argmax(x)", device="cuda")(x) == len(x) - 2


OUTER = "x: f32[50000]", "mean(unsqueeze(x, 1) * x)"


def test_a_tensor_that_is_never_stored_still_has_wide_indices():
    for inputs, is_wide in [(OUTER[0], True), ("x: f32[5000]", False)]:
        (kernel,) = one_line(inputs, OUTER[1])._program.kernels
        assert kernel.alternatives[0].steps[0].needs_wide_index({}) == is_wide


@pytest.mark.parametrize(
    ("inputs", "expression"),
    [
        ("x: f16[2 ** 29]", "sum(cat([x, x, x, x, x, x], 0))"),
        ("x: f16[8]", "sum(pad(x, [0, 2 ** 32]))"),
        ("x: f16[1, 1, T]", "max_pool1d(cat([x, x, x, x, x, x], 2), 2 ** 20)"),
    ],
)
def test_an_axis_that_is_never_stored_still_has_wide_indices(inputs, expression):
    (kernel,) = one_line(inputs, expression)._program.kernels
    assert kernel.alternatives[0].steps[0].needs_wide_index({"T": 1 << 29})


@pytest.mark.gpu
def test_a_huge_tensor_that_is_never_stored():
    x = normal(50000) + 1
    assert_close(one_line(*OUTER, device="cuda")(x), x.mean(dtype=float) ** 2, 1e-6)


@needs_compiler
@pytest.mark.parametrize("size", [1 << 22, "T"])
def test_a_long_sum_does_not_drift(size, device, tmp_path):
    model, x = one_line(f"x: f32[{size}]", "mean(x)", device=device), np.full(1 << 22, 0.1, np.float32)
    assert_close(run_generated(model, [x], tmp_path)[0] if device == "cpu" else model(x), 0.1, 1e-6)


@needs_compiler
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("conv1d(x, weight=w, bias=false, stride=2 ** 30, dilation=2 ** 30, padding=[[0, 2 ** 33]])", [1, 0, 0, 0, 0]),
        ("conv_transpose1d(x, weight=w, bias=false, dilation=2 ** 30, padding=[[0, 2 ** 32]])", [1, 2, 3]),
        ("conv_transpose1d(x, weight=w, bias=false, stride=2 ** 32, padding=[[2 ** 33, 0]])", [3, 6, 9, 12, 15]),
    ],
)
def test_far_places_do_not_wrap_round(call, expected, device, tmp_path):
    """NumPy could not hold the padded tensors."""
    model, x = one_line("x: f32[1, 1, T], w: f32[1, 1, 5]", call, device=device), np.float32([[[1, 2, 3]]])
    w = np.float32([[[1, 2, 3, 4, 5]]])
    assert (run_generated(model, [x, w], tmp_path)[0] if device == "cpu" else model(x, w)).tolist() == [[expected]]


def test_an_input_that_no_memory_could_hold_is_named():
    for x in (range(10**18), np.broadcast_to(1.0, [10**17])):
        with pytest.raises(cgraph.Error, match="the input `x`"):
            one_line("x: f32[N]", "x * 2")(x)

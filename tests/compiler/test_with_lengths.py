"""Each row of `model.with_lengths` is the old model on that row alone."""

import numpy as np
import pytest
import torch
from support import assert_close, normal, one_line, pretrained, random_cases, several  # noqa: F401
from support.case_drawing import cases
from support.host_kernels import needs_compiler, run_generated
from support.random_networks import assert_agree, network, resizing
from torch import nn
from twins import lively

import cgraph
from cgraph.compiler.library import OPERATIONS

SEQUENCE = "x: f32[N, 4, T]"


def assert_rows_alone(model, x, lengths, precision="f64", marked=None, run=None):
    """`x` has its rows first and its frames last. A row that is too short to run alone is passed over."""
    marked, padded = marked or model.with_lengths(str(next(iter(model.inputs.values())).shape[-1])), x.copy()
    for row, length in enumerate(lengths):
        padded[row, ..., length:] = np.nan
    inputs = [padded, np.array(lengths, np.int32)]
    results = dict(zip(marked.outputs, several(run(marked, inputs) if run else marked(*inputs))))
    batch, compared = next(iter(model.inputs.values())).shape[0], 0
    for row, length in enumerate(lengths):
        try:
            alone = several(model(x[row : row + 1, ..., :length]))
        except cgraph.InputError:
            continue
        compared += 1
        for (name, type), expected in zip(model.outputs.items(), alone):
            result = results[name].take([row], type.shape.index(batch))
            real = tuple(map(slice, expected.shape))
            assert_agree(result[real], expected, precision, f"row {row} of {lengths}\n{marked.source}")
            assert np.count_nonzero(result) == np.count_nonzero(result[real])
            if result.shape != expected.shape:
                assert results[f"{name}_lengths"][row] in expected.shape
    return compared


@pytest.mark.parametrize("seed", range(20))
def test_random_networks(seed, device):
    net = network(seed)
    model = net.compile(precision="f64", device=device)
    assert assert_rows_alone(model, normal(4, net.channels, 60, seed=seed), [47, 60, 0, 31])


@needs_compiler
@pytest.mark.parametrize("layer", ["conv1d(x, 2, 3, padding=1) + flip(arange(T), 0)", "sum(x, 2) / full([], T)"])
def test_on_the_host(layer, tmp_path):
    model = one_line(SEQUENCE, layer, precision="f64")
    assert assert_rows_alone(model, normal(2, 4, 20), [9, 20], run=lambda *call: run_generated(*call, tmp_path)) == 2


@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_operation_along_any_dimension_is_right_or_refused(operation):
    for case in cases(operation, 4, "with lengths"):
        model, inputs, _ = case.prepare("f64", "cpu")
        for dim, size in model._bind(tuple(each.shape for each in inputs)).items():
            axes = [[str(each) == dim for each in type.shape] for type in model.inputs.values()]
            cuts = [tuple(slice(size - 1 if is_cut else None) for is_cut in each) for each in axes]
            try:
                expected = several(model(*(each[cut] for each, cut in zip(inputs, cuts))))
                marked = model.batched().with_lengths(dim, "B")
                results = marked(*(np.stack([each, each]) for each in inputs), [size, max(size - 1, 0)])
            except cgraph.Error:
                continue
            for result, whole, alone in zip(several(results), several(model(*inputs)), expected):
                assert_close(result[0], whole, 1e-9, marked.source)
                if size > 1:  # an empty row's mean is zero
                    assert_close(result[1][tuple(map(slice, alone.shape))], alone, 1e-9, marked.source)


def test_any_resizing_is_right_or_refused():
    compared = 0
    for seed in range(30):
        try:
            compared += assert_rows_alone(resizing(seed).compile(precision="f64"), normal(4, 2, 20), [20, 13, 3, 1])
        except cgraph.Error:
            continue
    assert compared > 30


@pytest.mark.parametrize(
    "expression",
    [
        "sum(x, 2) / full([], T)",
        "sum(x * x, 2) / sqrt(full([], T - 1))",
        "x * (arange(T) / full([], T))",
        "x + flip(arange(T), 0)",
        "x + mean(cast(arange(T), f64))",
        "x / conv1d(full([1, 1, T], 1.0), 1, 3, padding=1, init=ones)",
        "x * conv1d(full([N, 1, T], 1.0), 4, 3, padding=1)",
        "x + conv1d(expand(mean(x, 2, keepdim=true), [N, 4, T]), 4, 3, padding=1)",
        "permute(x, [0, 2, 1]) + embedding(arange(T), 12, 4)",
        "cat([slice(x, 2, 1), reshape(slice(x, 2, maximum(T, 2)), [N, 4, 0])], 2)",
        "x + slice(sin(arange(50)), 0, 0, T)",
        "cat([x, full([N, 1, T], 2.0)], 1) |> conv1d(2, 3, padding=1)",
        "x |> permute([0, 2, 1]) |> reshape([N * T, 4]) |> linear(3) |> reshape([N, T, 3]) |> softmax(1)",
        "x |> permute([2, 0, 1]) |> reshape([T * N, 4]) |> linear(3) |> reshape([T, N, 3]) |> lstm(2, reverse=true)",
        "x |> reshape([N * 4, 1, T]) |> conv1d(1, 3, padding=1) |> reshape([N, 4, T]) |> amax(2)",
        "x |> slice(2, 0, T - 2) |> select(2, T - 3)",
        "x |> pad([0, -T % 4]) |> reshape([N, 4, (T + 3) // 4, 4]) |> sum(3) |> flip(2)",
        "x |> layer_norm([4, T], elementwise_affine=false)",
        "expand(arange(T // 2), [N, -1])",
        "matmul(softmax(matmul(permute(x, [0, 2, 1]), x), 2), permute(x, [0, 2, 1]))",
    ],
)
def test_a_size_written_as_the_dimension_is_the_rows_own(expression, device):
    model = one_line(SEQUENCE, expression, precision="f64", device=device)
    assert assert_rows_alone(model, normal(3, 4, 12), [7, 12, 3]) == 3


def test_a_large_forward_layer_may_run_on_what_all_rows_share():
    frames = "size(x, 2)"
    positions = f'arange({frames}) |> cast("float") |> reshape([{frames}, 1, 1]) |> gru(300) |> sum([1, 2])'
    model = one_line(SEQUENCE, f"x + ({positions})", precision="f64")
    source = f"graph g({SEQUENCE}, n: i32[N]) -> (y) {{ x = with_lengths(x, n, 2)  y = x + ({positions}) }}"
    marked = cgraph.compile_source(source, weights=model.weights, precision="f64", device="cpu")
    x = normal(2, 4, 12)
    assert_agree(marked(x, [12, 7])[1:, :, :7], model(x[1:, :, :7]), "f64")


def test_inputs_of_other_forms():
    inputs = "x: f32[N, T], half: f32[M, T // 2], table: f32[T], gain: f32[N, 1], shared: f32[3]"
    model = one_line(inputs, "sum(x * flip(table, 0) * gain, 1) + mean(half, 1) + sum(shared)", precision="f64")
    marked = model.with_lengths("T")
    assert [*map(str, marked.inputs.values())][1::4] == ["f64[N, T // 2]", "i32[N]"]
    x, half, table, gain, shared = normal(2, 9), normal(2, 4), normal(9, seed=1), normal(2, 1), normal(3)
    alone = model(x[1:, :5], half[1:, :2], table[:5], gain[1:], shared)
    assert_agree(marked(x, half, table, gain, shared, [9, 5])[1:], alone, "f64")


def test_a_model_of_one_row_takes_lengths_before_or_after_it_is_batched():
    model = one_line("x: f32[1, 4, T]", "flip(conv1d(x, 2, 3) + flip(arange(T - 2), 0), 2) / full([], T)")
    x, alone = normal(2, 1, 4, 9), model(normal(2, 1, 4, 9)[1, ..., :6])
    for y, counts in (
        model.with_lengths("T").batched()(x, [[9], [6]]),
        model.batched().with_lengths("T")(x, [9, 6]),
    ):
        assert counts.ravel().tolist() == [7, 4]
        assert_agree(y[1, ..., :4], alone, "f32")


def test_a_condition_that_the_program_states_holds_for_each_row():
    model = one_line(SEQUENCE, "sum(x, 2)  _ = sym_constrain_range(T % 4, min=1)").with_lengths("T")
    assert model(normal(3, 4, 8), [5, 0, 7]).shape == (3, 4)
    for each, lengths in ((model, [5, 4]), (model.batched(), [[5, 4]])):
        with pytest.raises(cgraph.InputError, match=r"in row 1, .* at least"):
            each(normal(*np.shape(lengths), 4, 9), lengths)


def test_a_choice_that_all_rows_share():
    either = "cond(wide, conv1d(x, 4, 5) |> amax(2), mean(x, 2))  _ = sym_constrain_range(T % 4, min=1)"
    model, x = one_line(f"{SEQUENCE}, wide: bool[]", either), normal(2, 4, 9)
    marked = model.with_lengths("T")
    for wide, length in ((True, 6), (False, 2)):
        assert_agree(marked(x, wide, [9, length])[1:], model(x[1:, :, :length], wide), "f32")
    with pytest.raises(cgraph.InputError, match="in row 1"):
        marked(x, True, [9, 8])


def test_rows_that_the_model_mixes_run_alone_only_if_they_are_named():
    model = one_line(SEQUENCE, "x - mean(x)", precision="f64")
    with pytest.raises(cgraph.CompileError, match='batch="N"'):
        model.with_lengths("T")
    assert assert_rows_alone(model, normal(2, 4, 9), [5, 9], marked=model.with_lengths("T", batch="N")) == 2


@pytest.mark.parametrize(
    ("inputs", "expression", "arguments", "message"),
    [
        (SEQUENCE, "x", ["W"], "no dimension 'W'; its inputs have `N`, `T`"),
        (SEQUENCE, "x", [2], "takes the name of a dimension"),
        (SEQUENCE, "x", ["T", "B"], "no dimension 'B'"),
        (SEQUENCE, "x", ["T", "T"], "cannot lie along `T`"),
        ("x: f32[N, H, W]", "x", ["W"], "any of `H`, `N` could count the rows"),
        ("x: f32[4, T]", "x", ["T"], "add one with `batched` first"),
        (f"{SEQUENCE}, lengths: i32[N]", "x", ["T"], "has the name `lengths` already"),
        (f"{SEQUENCE}, n: i32[N]", "with_lengths(x, n, 2)", ["T"], "gives this model lengths already"),
        (SEQUENCE, "reshape(x, [-1])", ["T"], "does not have its rows on one axis"),
        (SEQUENCE, "sum(x)", ["T", "N"], "differs from row to row, but has no axis"),
        (SEQUENCE, "x + interpolate(full([1, 4, 3], 1.0), size=[T])", ["T"], "`interpolate` cannot resize each row"),
        (SEQUENCE, "argmax(reshape(x, [N, 4 * T]), 1)", ["T"], "padding among its elements"),
        (SEQUENCE, "reshape(x, [N, 4 * T])", ["T"], "padding among its elements"),
    ],
)
def test_refusals(inputs, expression, arguments, message):
    with pytest.raises(cgraph.Error, match=message):
        one_line(inputs, expression).with_lengths(*arguments)


class Scorer(nn.Module):
    """A spectrogram, a bidirectional layer, and statistics over time."""

    def __init__(self):
        super().__init__()
        self.front, self.norm = nn.Conv1d(1, 10, 16, 4, padding=8, padding_mode="reflect"), nn.InstanceNorm1d(5)
        self.rnn, self.head = nn.GRU(5, 6, batch_first=True, bidirectional=True), nn.Linear(12, 3)

    def forward(self, audio):
        real, imaginary = self.front((audio / audio.std(1, keepdim=True))[:, None]).chunk(2, 1)
        frames = self.norm((real**2 + imaginary**2 + 1e-3).log()).transpose(1, 2)
        batch, steps, _ = frames.shape
        frames = frames + (torch.arange(steps) / steps)[:, None]
        scores = self.head(self.rnn(frames)[0].reshape(batch * steps, -1)).reshape(batch, steps, -1)
        return scores, scores.sum(1) / steps**0.5


def test_a_module_from_pytorch(device):
    module, axes = lively(Scorer().double(), 0).eval(), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    model = cgraph.from_torch(module, torch.randn(2, 50, dtype=torch.float64), [axes], device=device)
    x = normal(3, 64).astype(float)
    assert assert_rows_alone(model, x, [64, 23, 41], "f32") == 3


def test_plcmos(device):
    model = cgraph.compile(pretrained("plcmos_v2.onnx"), device=device, precision="f32")
    spectra, raters, lengths = normal(3, 1, 30, 257), normal(3, 64), [30, 11, 19]
    alone = [model(spectra[k : k + 1, :, :length], raters[k : k + 1]) for k, length in enumerate(lengths)]
    assert_agree(model.with_lengths("frames")(spectra, raters, lengths), np.concatenate(alone), "f32")

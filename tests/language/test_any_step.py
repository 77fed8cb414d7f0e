"""A cell's body is any graph: what that means, and what is derived from it."""

import numpy as np
import pytest
from support import assert_close, normal
from support.random_cells import random_cell
from support.random_networks import assert_agree, lively
from support.steps import ODD, PROGRAMS, TANH

import cgraph

ALONG_TIME = [name for name in PROGRAMS if name != "decoder"]


@pytest.mark.parametrize("precision", ["f64", "f32", "f16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_pytorch(name, precision, device):
    program = PROGRAMS[name]
    model, inputs = program.compile(precision=precision, device=device), program.inputs(5, 3)
    for _ in range(1 if device == "cpu" else 3):
        assert_agree(model(*inputs), program.expected(inputs), precision)


@pytest.mark.rounds(30)
def test_random_cells(round, device):
    cell = random_cell(round)
    model, inputs = lively(cell.source, precision="f64", device=device), cell.inputs(4, 3)
    again = cgraph.compile_source(model.dump("optimized"), weights=model.weights, device=device)
    for each in (model, again):
        assert_agree(each(*inputs), cell.expected(inputs), "f64", cell.source)


@pytest.mark.parametrize("stage", ["parsed", "optimized"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_dumps_compile_back(name, stage):
    program = PROGRAMS[name]
    model, inputs = program.compile(precision="f64"), program.inputs(4, 2)
    for dims in ({}, {"N": 2}):
        again = cgraph.compile_source(model.dump(stage, **dims), weights=model.weights, device="cpu")
        assert_agree(again(*inputs), model(*inputs), "f64")


@pytest.mark.parametrize("batch", [None, 1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_new_batch(name, batch):
    program = PROGRAMS[name]
    model = lively(program.source.replace(", N", f", {batch or 'N'}"), precision="f64")
    rows = [program.inputs(4, batch or 3, seed) for seed in range(2)]
    assert_agree(model.batched()(*map(np.stack, zip(*rows))), [*map(np.stack, zip(*(model(*x) for x in rows)))], "f64")


@pytest.mark.parametrize("options", ["", ", reverse=true"])
@pytest.mark.parametrize("name", ALONG_TIME)
def test_each_row_of_mixed_lengths_equals_its_run_alone(name, options, device):
    program = PROGRAMS[name]
    source = program.source.replace("= c(x)", f"= c(x{options})").replace("= c(tokens)", f"= c(tokens{options})")
    model, (x,), lengths = lively(source, precision="f32", device=device), program.inputs(5, 3), [5, 1, 3]
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan if x.dtype.kind == "f" else -100
    results = model.with_lengths("T", batch="N")(x, lengths)
    for row, length in enumerate(lengths):
        for result, alone in zip(results, model(x[:length, [row]])):
            assert_agree(result[: len(alone), [row]], alone, "f32")
            assert not result[len(alone) :, row].any()


@pytest.mark.parametrize("name", ALONG_TIME)
def test_streams_and_pools(name, device):
    program = PROGRAMS[name]
    model, (x,) = program.compile(precision="f32", device=device), program.inputs(7, 2)
    stream, pool, expected = model.stream("T"), model.pool("T", capacity=2, batch="N"), model(x)
    ids, padded = [pool.open(), pool.open()], np.concatenate([x[4:], np.full_like(x[:1], -100)])
    streamed = [*map(stream.push, np.split(x, [1, 1, 4])), stream.flush()]
    pooled = [pool.push(ids, x[:4])[0], pool.push(ids, padded, lengths=[3, 3])[0], pool.close(ids)[0]]
    for pieces in (streamed, pooled):
        assert_agree([np.concatenate([p for p in own if p is not None]) for own in zip(*pieces)], expected, "f32")


@pytest.mark.parametrize("rnn", ["auto", "resident"])
def test_a_decoder_checks_its_first_token(rnn, device):
    program = PROGRAMS["decoder"]
    with pytest.raises(cgraph.InputError, match="an index must be from 0 to 69, found 70"):
        program.compile(precision="f16", device=device, rnn=rnn)(normal(1, 2, 32), [[3, 70]])


def test_a_bad_index_at_any_step_is_found(device):
    cell = "cell c(x) -> (y) { state k: i64[]  k = k + x  y = embedding(k, 4, 2)  k = k + cast(sum(y, 1) > 99, i64) }"
    model = lively(f"{cell} graph g(x: i64[T, N]) -> (y) {{ y = c(x) }}", device=device)
    for _ in range(3):
        assert model([[1], [2], [-3]]).shape == (3, 1, 2)
        with pytest.raises(cgraph.InputError, match="found 5"):
            model([[1], [4], [-3]])


def test_the_count_of_steps_may_be_a_dimension_and_a_type_says_what_is_whole(device):
    source = """cell c(memory: f32[N, S, 4], query) -> (y) {
      state h: [4]
      h = sum(softmax(matmul(memory, unsqueeze(h + query, 2)), 1) * memory, 1)  y = h
    }
    graph g(memory: f32[N, S, 4], query: f32[N, 4]) -> (y) { y = c(memory, query, steps=2 * S) }"""
    model, memory, query = lively(source, device=device, precision="f32"), normal(2, 3, 4), normal(2, 4)
    h, expected = 0, []
    for _ in range(6):
        scores = np.exp(memory @ (h + query)[..., None])
        expected.append(h := (scores / scores.sum(1, keepdims=True) * memory).sum(1))
    for each in (
        model,
        model.specialize(N=2),
        cgraph.compile_source(model.dump(), seed=0, device=device, precision="f32"),
    ):
        assert_close(each(memory, query), expected, 1e-5)


def test_rows_that_meet_in_a_cell_are_not_taken_apart():
    source = "cell c(x) -> (h) { state h: [2]  h = x + mean(h, 0) }  graph g(x: f32[T, N, 2]) -> (y) { y = c(x) }"
    model, x = lively(source), normal(2, 3, 2)
    assert_close(model(x)[1], x[1] + x[0].mean(0), 1e-6)
    assert_close(model.batched()(np.stack([x, -x]))[1], -model(x), 1e-6)
    for derive in (lambda: model.pool("T", capacity=2), lambda: model.with_lengths("T")):
        with pytest.raises(cgraph.CompileError, match=r"works along|mix"):
            derive()


@pytest.mark.parametrize(
    ("input", "expression", "left"),
    [
        ("f32[T, N, 4]", "x |> linear(32) |> c(bidirectional=true)", ["c"]),
        ("f32[T, N, 4]", "x |> flip(0) |> c |> flip(0)", ["c"]),
        ("f32[N, 2, T, 3]", 'x |> conv2d(8, 1) |> rearrange("n c t f -> t n (c f)") |> c', None),
    ],
)
def test_the_passes_serve_cells(input, expression, left):
    model = lively(f"{TANH}graph g(x: {input}) -> (y) {{ y = {expression} }}", precision="f32")
    x = normal(5, 2, 4, 3) if left is None else normal(5, 2, 4)
    assert model.compare(x).agrees
    top = [kernel.operations for kernel in model._program.kernels]
    assert top == ([("conv2d",), ("c",)] if left is None else [("c",)])


def test_a_state_as_wide_as_the_batch_is_written_back():
    model = lively(ODD.format("state h: [size(x, 0)]  h = h + matmul(x, permute(x, [1, 0]))"))
    assert_agree(model.specialize(T=3)(normal(3, 2, 4)), model(normal(3, 2, 4)), "f32")


@pytest.mark.parametrize(
    "y",
    [
        "with_lengths(whole(x, x), n, 0, batch_dim=1)",
        "with_lengths(x + sum(x, 0) + select(x, 0, 0), n, 0, batch_dim=1)",
        "whole(with_lengths(x, n, 0, batch_dim=1), x)",
        "twice(with_lengths(x, n, 0, batch_dim=1))",
        "centred(x, lengths=n)",
    ],
)
def test_padding_cannot_get_in_through_a_cell(y):
    source = f"""cell whole(x, memory: f32[S, N, 1]) -> (h) {{ state h: [1]  h = x + sum(memory, 0) }}
    cell centred(x) -> (y) {{ state h: [1]  h = h + x  y = h - mean(h, 0) }}
    block twice(x) -> (y) {{ y = whole(x, x) }}
    graph g(x: f32[T, N, 1], n: i32[N]) -> (y) {{ y = {y} }}"""
    with pytest.raises(cgraph.CompileError, match="E0208"):
        lively(source)


def test_a_cell_that_reads_its_whole_sequence_cannot_stream():
    source = """cell c(x, memory: f32[S, N, 1]) -> (h) { state h: [1]  h = x + sum(memory, 0) }
    graph g(x: f32[T, N, 1]) -> (y) { y = c(x, x) }"""
    with pytest.raises(cgraph.CompileError, match="E0209"):
        lively(source).stream("T")


def test_a_first_frame_may_start_a_state_before_the_mark():
    source = """cell c(x) -> (h) { state h: [2]  h = x + h / 2 }
    graph g(x: f32[T, N, 2], n: i32[N]) -> (y) {
      y = c(x, h=unsqueeze(select(x, 0, 0), 0)) |> with_lengths(n, 0, batch_dim=1)
    }"""
    model, x = lively(source), normal(4, 2, 2)
    assert_close(model(x, [4, 2])[:2, 1:], model(x[:2, 1:], [2]), 1e-6)

"""For any cutting into chunks, the pieces joined equal the whole run."""

import contextlib
import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import EXAMPLES, normal, one_line, several
from support.host_kernels import needs_compiler, stream_generated
from support.random_networks import Network, assert_agree, gpu_options, lively, network, resizing

import cgraph

gpu = pytest.mark.gpu
SEQUENCE = "x: f32[N, 4, T]"
DUAL_PATH = Network(
    8,
    """x = x |> conv1d(8, 3, padding=1) |> rearrange("n (c f) t -> f (n t) c", f=4) |> gru(3, bidirectional=true)
      |> rearrange("f (n t) c -> t (n f) c", n=size(x, 0)) |> lstm(5)
      |> rearrange("t (n f) c -> n (c f) t", f=4)""",
    None,
)
BY_LENGTH = [
    "pad(x, [maximum(4 - T, 0), 0], value=0.5)",
    'pad(x, [minimum(T - 1, 3), 0], mode="reflect")',
    "cat([slice(x, dim=2, stop=3), x], 2)",
    "slice(x, dim=2, start=minimum(3, T - 1))",
    "x - mean(slice(x, dim=2, stop=5), 2, keepdim=true)",
    "x - sum(slice(x, dim=2, stop=minimum(T // 2, 3)), 2, keepdim=true)",
    "slice(x, dim=2, start=T // 4 * 4) |> conv1d(2, 2)",
    "conv1d(x, 2, 3, padding=1) |> interpolate(scale_factor=3) |> conv1d(2, 2)",
    'unsqueeze(x, 3) |> interpolate(scale_factor=[1, 3], mode="bilinear") |> norm(dim=3)',
    "cat([x, full([N, 2, T], 0.5), slice(x, dim=2, stop=1) |> expand([-1, -1, T])], 1)",
    "argmax(x, 1) |> embedding(4, 3) |> permute([0, 2, 1])",
]


def joined(stream, chunks, axis):
    """The first output's pieces joined, and then any others, which come only at the flush."""
    *pieces, last = [*(several(stream.push(chunk)) for chunk in chunks), several(stream.flush())]
    assert all(each is None for piece in pieces for each in piece[1:])
    if all(piece[0] is None for piece in pieces):
        return last
    return [np.concatenate([piece[0] for piece in (*pieces, last)], axis), *last[1:]]


def cut(x, axis, rng, sizes):
    ends = np.cumsum(rng.choice(sizes, 2 * x.shape[axis] + 1))
    return np.split(x, ends[ends <= x.shape[axis]], axis)


def check(net, seed, runs, start=lambda model: model.stream("T"), **options):
    """Each of the `runs` has a range for the whole length, and the sizes that its chunks may have."""
    rng, model, reference = np.random.default_rng(seed), net.compile(**options), net.compile(precision="f64")
    for lengths, sizes in runs:
        x = normal(2, net.channels, rng.integers(*lengths), seed=seed).astype(np.float16)
        chunks, expected = cut(x, 2, rng, sizes), None
        with contextlib.suppress(cgraph.InputError):
            expected = reference(x)
        with pytest.raises(cgraph.InputError) if expected is None else contextlib.nullcontext():
            results = joined(start(model), chunks, 2)
        if expected is not None:
            assert_agree(results, expected, options["precision"], f"{[c.shape[2] for c in chunks]}\n{net.source()}")


@pytest.mark.parametrize("seed", range(50))
def test_the_pieces_equal_the_whole(seed):
    runs = [((0, 6), [0, 1, 2]), ((10, 30), [1]), ((40, 90), [0, 1, 2, 3, 7, 30])]
    check(network(seed, streams=True), seed, runs, precision="f64")


def test_any_resizing_streams_or_is_refused():
    streamed = 0
    for seed in range(80):
        try:
            check(resizing(seed), seed, [((0, 4), [1]), ((4, 9), [0, 1, 2]), ((30, 50), [1, 1, 5])], precision="f64")
            streamed += 1
        except cgraph.Error as refusal:
            if not (isinstance(refusal, cgraph.CompileError) or "cannot stream along" in str(refusal)):
                raise
    assert streamed > 25


@pytest.mark.parametrize("expression", BY_LENGTH)
def test_sizes_that_depend_on_the_length(expression, device):
    options = {"device": device, "precision": "f32"}
    check(Network(4, f"x = {expression}", None), 0, [((n, n + 1), [1]) for n in (1, 2, 3, 6, 15)], **options)


@pytest.mark.parametrize("ending", ["relu", "slice(dim=2, start=-1)", 'conv1d(2, 3, padding="same")'])
@pytest.mark.parametrize("frames", [2, 5, 14])
def test_padding_or_trimming_to_a_fixed_length(ending, frames):
    model, x = one_line(SEQUENCE, f"pad(x, [0, 5 - T]) |> {ending}"), normal(1, 4, frames)
    stream = model.stream("T")
    assert all(stream.push(frame) is None for frame in np.split(x, frames, 2))
    assert_agree(stream.flush(), model(x), "f32")


@pytest.mark.parametrize(
    "body",
    [
        "x = conv1d(x, 2, 400, 160)  x = x - mean(slice(x, dim=2, stop=10), 2, keepdim=true)",
        "x = conv1d(x, 2, kernel_size=2048, stride=256) |> slice(dim=2, start=-10)",
        'x = conv1d(x, 2, 3, dilation=5000, padding="same") |> slice(dim=2, stop=2000)',
        'x = slice(x, dim=2, stop=2000) |> rearrange("n (c k) t -> n c (t k)", k=2) |> conv1d(2, 3, padding=1)',
    ],
)
def test_limits_that_are_far_off(body):
    check(Network(2, body, None), 0, [((9000, 12000), [0, 300, 441])], precision="f64")


@needs_compiler
@pytest.mark.parametrize("seed", range(100, 104))
def test_generated_kernels_stream_on_the_host(seed, tmp_path):
    def start(model):
        return stream_generated(model, "T", tmp_path, best=seed % 2)

    check(network(seed, streams=True), seed, [((20, 24), [9])], start, precision="f16")


@gpu
@pytest.mark.parametrize("seed", range(200, 250))
def test_the_pieces_equal_the_whole_on_a_gpu(seed):
    check(network(seed, streams=True), seed, [((20, 40), [0, 1, 6])], **gpu_options(seed))


@pytest.mark.parametrize("seed", [None, *(pytest.param(seed, marks=gpu) for seed in range(5))])
def test_a_dual_path_network(seed):
    check(DUAL_PATH, 0, [((20, 21), [0, 1, 4])], **{"precision": "f64"} if seed is None else gpu_options(seed))


@pytest.mark.parametrize(
    ("name", "shape", "axes", "latency"),
    [("enhance", (1, 1, 9, 161), (2, 2), 0), ("keyword", (2, 80, 25), (2, 0), 4), ("vad", (12, 576), (0, 0), 0)],
)
@pytest.mark.parametrize("sizes", [[1], [0, 2, 5]], ids=str)
def test_the_examples_stream(name, shape, axes, latency, sizes, device):
    precision, x = "f16" if device == "cuda" else "f32", normal(*shape).astype(np.float16)
    model = lively((EXAMPLES / f"{name}.cgraph").read_text(), device=device, precision=precision)
    reference = cgraph.compile_source(model.source, weights=model.weights, device="cpu")
    stream = model.stream("T")
    assert stream.latency == latency
    assert_agree(joined(stream, cut(x, axes[0], np.random.default_rng(0), sizes), axes[1]), reference(x), precision)


@pytest.mark.parametrize(
    ("layers", "latency", "counts"),
    [
        ("relu", 0, [1, 1, 1, 1, 1, 1, 0]),
        ('conv1d(4, 3, padding="causal", dilation=4)', 0, [1, 1, 1, 1, 1, 1, 0]),
        ("conv1d(4, 3, padding=2, dilation=2) |> conv1d(4, 3, padding=1)", 3, [0, 0, 0, 1, 1, 1, 3]),
        ("conv1d(4, 3)", 2, [0, 0, 1, 1, 1, 1, 0]),
        ("max_pool1d(2)", 1, [0, 1, 0, 1, 0, 1, 0]),
        ("conv_transpose1d(4, 4, 2)", 0, [2, 2, 2, 2, 2, 2, 2]),
        ("conv_transpose1d(4, 4, 2, 1)", 1, [1, 2, 2, 2, 2, 2, 1]),
        ('conv1d(4, 3, padding=[[2, 0]], padding_mode="reflect")', 2, [0, 0, 3, 1, 1, 1, 0]),
    ],
)
def test_frames_come_as_soon_as_they_can(layers, latency, counts):
    stream = one_line(SEQUENCE, f"x |> {layers}").stream("T")
    assert stream.latency == latency
    pieces = [*map(stream.push, np.split(normal(1, 4, 6), 6, 2)), stream.flush()]
    assert [piece.shape[2] for piece in pieces] == counts


def test_other_inputs_are_given_once_and_states_come_last(device):
    source = """graph g(x: f32[T, N, 4], fast: f32[2 * T, N, 4], voice: f32[N, 3], h: f32[1, N, 8]) -> (y, last) {
      slow = fast |> rearrange("(t k) n c -> t n (k c)", k=2)
      y, last = cat([x + linear(voice, 4), slow], 2) |> gru(8, h=h)
    }"""
    model = lively(source, device=device, precision="f32")
    x, fast, voice, h = normal(9, 2, 4), normal(18, 2, 4, seed=1), normal(2, 3), normal(1, 2, 8)
    expected, stream = model(x, fast, voice, h), model.stream("T", voice=voice, h=h)
    voice[:] = np.nan  # the stream has its own copy
    pieces = [stream.push(x[a:b], fast=fast[2 * a : 2 * b]) for a, b in itertools.pairwise([0, 0, 1, 1, 5, 9])]
    assert [piece.last for piece in pieces] == [None] * 5
    end = stream.flush()
    assert_agree([np.concatenate([piece.y for piece in (*pieces, end)]), end.last], expected, "f32")


def test_streams_of_one_model_are_independent(device):
    model = DUAL_PATH.compile(device=device, precision="f32")
    inputs = [normal(1 + k % 2, 8, 40, seed=k) for k in range(6)]

    def work(x):
        first, second = model.stream("T"), model.stream("T")
        pieces = [(first.push(chunk), second.push(-chunk)) for chunk in np.split(x, 20, 2)]
        return [np.concatenate(each, 2) for each in zip(*pieces, (first.flush(), second.flush()))]

    with ThreadPoolExecutor(6) as pool:
        for x, results in zip(inputs, pool.map(work, inputs)):
            assert_agree(results, [model(x), model(-x)], "f32")


def test_a_slow_state_does_not_stall_in_half_precision(device):
    source = """cell leaky(x) -> (h) { state h: [8]  h = h + (x - h) / 4096 }
    graph g(x: f32[T, 1, 8]) -> (y) { y = leaky(x) }"""
    stream = cgraph.compile_source(source, device=device, precision="f16").stream("T")
    stream.push(np.ones((8000, 1, 8)))
    last = [stream.push(np.ones((1, 1, 8))) for _ in range(300)][-1]
    assert last == pytest.approx(1 - (1 - 1 / 4096) ** 8300, abs=1e-3)


def test_a_long_stream_repeats_a_few_steps_and_holds_no_more(monkeypatch):
    model = one_line(SEQUENCE, "x |> conv1d(4, 5, 2, 2) |> max_pool1d(3) |> conv_transpose1d(4, 4, 2, 1)")
    stream, seen, held = model.stream("T"), set(), []
    backend, run = stream._streamer.backend, stream._streamer.backend.run

    def watched(chunks, dims, stream_state):
        seen.add(frozenset(dims.items()))
        held.append(sum(state.size for state in stream_state))
        return run(chunks, dims, stream_state)

    monkeypatch.setattr(backend, "run", watched)
    for _ in range(600):
        stream.push(normal(1, 4, 1))
    assert len(seen) < 30 and max(held) == max(held[:30])


def test_a_causal_network_plans_no_more_for_its_start_or_its_length(monkeypatch):
    model = one_line(SEQUENCE, 'x |> for i in 0..7 { conv1d(4, 2, padding="causal", dilation=2 ** i) }')
    backend, seen = model.stream("T")._streamer.backend, set()
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda x, dims, state: seen.add((*dims.items(),)) or run(x, dims, state))
    for frames in (1, 2, 30, 150):
        joined(model.stream("T"), np.split(normal(1, 4, frames), frames, 2), 2)
    assert len(seen) == 2  # a push and a flush


def test_the_latency_may_depend_on_other_sizes():
    skipping = one_line(f"{SEQUENCE}, k: f32[K]", "slice(x, dim=2, start=K)")
    assert skipping.stream("T", k=normal(3)).latency == 3
    stream = one_line("x: f32[1, 1, T, F]", 'x |> rearrange("n c t f -> n c (t f)") |> conv1d(2, 7)').stream("T")
    with pytest.raises(cgraph.InputError, match="depends on `F`"):
        stream.latency  # noqa: B018
    stream.push(normal(1, 1, 0, 3))
    assert stream.latency == 2


def test_pieces_are_of_the_chunks_library():
    stream = one_line(SEQUENCE, "conv1d(x, 2, 3, padding=1)").stream("T")
    assert all(isinstance(each, torch.Tensor) for each in (stream.push(torch.ones(1, 4, 3)), stream.flush()))


@gpu
@pytest.mark.parametrize("keep", [True, False])
def test_gpu_chunks_stay_there_and_in_order(keep):
    import cupy

    model, x = DUAL_PATH.compile(device="cuda", precision="f16"), normal(2, 8, 120).astype(np.float16)
    stream, queues, pieces = model.stream("T"), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], []
    for number, chunk in enumerate(np.split(x, 60, 2)):
        with queues[number // 7 % 2]:
            piece = stream.push(cupy.asarray(np.ascontiguousarray(chunk)))
            pieces.append(piece if keep else piece.get())
    pieces.append(stream.flush())
    cupy.cuda.Device().synchronize()
    assert isinstance(pieces[-1], cupy.ndarray)
    assert_agree(np.concatenate([cupy.asnumpy(each) for each in pieces], 2), DUAL_PATH.compile()(x), "f16")


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("x |> permute([2, 0, 1]) |> ^gru(3, reverse=true)", "runs backwards"),
        ("x |> permute([2, 0, 1]) |> ^lstm(3, bidirectional=true)", "runs backwards"),
        ("x - ^mean(x, 2, keepdim=true)", "`mean` reads the whole of axis 2"),
        ("^softmax(x, 2)", "reads the whole"),
        ("^instance_norm(x)", "reads the whole"),
        ("^flip(x, [2])", "reads the whole"),
        ('^conv1d(x, 4, 3, stride=2, padding="same")', 'a strided "same"'),
        ('^conv1d(x, 4, 3, padding=1, padding_mode="circular")', "circular padding"),
        ("^slice(x, dim=2, stop=T // 2)", "another rate"),
        ("^pad(x, [0, T]) + conv_transpose1d(x, 4, 2, 2)", "another rate"),
        ("slice(x, dim=2, stop=2000) |> ^pad([0, maximum(T - 2000, 0)])", "another rate"),
        ("^cat([x, x], 2)", "hold all of one sequence"),
        ("^x - slice(x, dim=2, start=-1)", "waits for the end"),
        ("^matmul(permute(x, [0, 2, 1]), x)", "every frame with every other"),
        ('x |> ^rearrange("n c t -> n (c t)")', "not in order"),
    ],
)
def test_what_cannot_stream_is_refused(expression, text):
    model = cgraph.compile_source(
        f"graph g({SEQUENCE}) -> (y) {{\ny = {expression.replace('^', '')} }}", seed=0, device="cpu"
    )
    with pytest.raises(cgraph.CompileError, match=text) as caught:
        model.stream("T")
    (found,) = caught.value.diagnostics
    assert (found.code, found.line, found.column) == ("E0209", 2, expression.index("^") + 5)


def test_a_program_for_short_inputs_only_is_refused():
    stream = one_line(SEQUENCE, "slice(x, dim=2, stop=5 - T)").stream("T")
    with pytest.raises(cgraph.InputError, match="may not be large: `slice` needs"):
        stream.push(normal(1, 4, 1))


def test_a_rate_that_depends_on_another_size():
    """The result keeps up with its input when that size is 12, and frames pile up when it is 6."""
    model, x = one_line(f"{SEQUENCE}, k: f32[K]", "slice(x, dim=2, stop=T * K // 12)"), normal(1, 4, 90)
    for k in (normal(12), normal(6)):
        assert_agree(joined(model.stream("T", k=k), np.split(x, 90, 2), 2), model(x, k), "f32")


def test_a_strided_same_streams_if_its_start_is_fixed():
    model, x = one_line(SEQUENCE, 'conv1d(x, 4, 2, stride=2, padding="same")'), normal(1, 4, 7)
    assert_agree(joined(model.stream("T"), np.split(x, 7, 2), 2), model(x), "f32")


def test_mistakes_lose_nothing(device):
    model, x = one_line(f"{SEQUENCE}, b: f32[N, 1, 1]", "conv1d(x + b, 2, 4)", device=device), normal(2, 4, 6)
    b = normal(2, 1, 1)
    for start, text in [(lambda: model.stream("U"), "no dimension 'U'"), (lambda: model.stream("T"), "needs `b`")]:
        with pytest.raises(cgraph.InputError, match=text):
            start()
    stream = model.stream("T", b=b)
    for misuse, text in [(lambda: model.stream(x), "name of a dimension"), (lambda: copy.copy(stream), "be copied")]:
        with pytest.raises(cgraph.InputError, match=text):
            misuse()
    with pytest.raises(cgraph.InputError, match="needs a `push`"):
        stream.flush()
    with pytest.raises(cgraph.InputError, match="N = 2"):
        stream.push(x[:1])
    first = stream.push(x[..., :2])
    for wrong, text in [(x[:1], r"must have the shape \[2, 4, 6\]"), (x[0], "must have"), (x + 0j, "wrong type")]:
        with pytest.raises(cgraph.InputError, match=text):
            stream.push(wrong)
    with pytest.raises(cgraph.InputError, match="T = 2"):
        stream.flush()
    assert_agree(np.concatenate([first, stream.push(x[..., 2:]), stream.flush()], 2), model(x, b), None)
    with pytest.raises(cgraph.InputError, match="has been flushed"):
        stream.push(x)


def test_frames_in_groups_that_depend_on_the_length_are_refused():
    pairs = "slice(x, dim=1, stop=3) |> unsqueeze(1) |> add(unsqueeze(x, 2))"
    model = one_line("x: f32[N, T]", pairs + ' |> rearrange("n t k -> n (t k)") |> cumsum(1)')
    with pytest.raises(cgraph.CompileError, match="depends on the whole length"):
        model.stream("T")

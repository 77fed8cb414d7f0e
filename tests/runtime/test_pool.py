"""What a pool promises besides the right results: ids, failures, steps, threads and memory."""

import contextlib
import copy
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import normal, one_line, pretrained
from support.host_kernels import needs_compiler, pool_generated
from support.random_networks import assert_agree, lively

import cgraph

gpu = pytest.mark.gpu
SPEAKER = """graph g(x: f32[T, N, 4], fast: f32[2 * T, N, 4], voice: i64[N], h: f32[1, N, 8]) -> (y, last) {
  slow = fast |> rearrange("(t k) n c -> t n (k c)", k=2)
  y, last = cat([x + embedding(voice, 5, 4), slow], 2) |> gru(8, h=h)
}"""
STEP = """graph g(h: f32[2, N, 8], x: f32[N, S]) -> (hn, y) {
  y, hn = x |> mean(1, keepdim=true) |> linear(3) |> unsqueeze(0) |> gru(8, 2, h=h)
}"""
WINDOWED = 'x |> conv1d(4, 3, 2, 1) |> rearrange("n c t -> n t c") |> gru(5, batch_first=true)'


def windowed(**options):
    return lively(f"graph g(x: f32[N, 4, T]) -> (y) {{ y = {WINDOWED} }}", **{"precision": "f32"} | options)


def whole(pool, id, x):
    pieces = [*(pool.push([id], chunk) for chunk in np.split(x, 3, 2)), pool.close([id])]
    return np.concatenate([result[:, : count[0]] for result, count in pieces], 1)


def test_other_inputs_are_given_at_the_open_and_states_come_at_the_close(device):
    model = lively(SPEAKER, device=device, precision="f32")
    x, fast, voice, h = normal(6, 3, 4), normal(12, 3, 4, seed=1), np.array([4, 0, 2]), normal(1, 3, 8)
    expected, pool = model(x, fast, voice, h), model.pool("T", capacity=3)
    ids = [pool.open(voice=voice[:1], h=h[:, :1]), *(pool.open(voice=voice[k], h=h[:, k]) for k in (1, 2))]
    h[:] = np.nan  # the pool has its own copy
    first, counts = pool.push(ids, x[:2], fast=fast[:4])
    assert first.last is None and counts.y.tolist() == [2, 2, 2] and counts.last.tolist() == [0, 0, 0]
    second, _ = pool.push(ids[::-1], x[2:, ::-1], fast[4:, ::-1])
    end, counts = pool.close(ids)
    assert end.y.shape == (0, 3, 8) and counts.last.tolist() == [1, 1, 1]
    assert_agree([np.concatenate([first.y, second.y[:, ::-1]]), end.last], expected, "f32")


def check_steps(model, pool, precision="f32"):
    rng, starts = np.random.default_rng(0), [np.zeros((2, 1, 8)), normal(2, 1, 8), np.zeros((2, 1, 8))]
    states = dict(zip([pool.open(), pool.open(h=starts[1]), pool.open()], starts))
    for step in range(8):
        ids = rng.permutation([*states])[: 1 + step % 3].tolist()
        x = normal(len(ids), 6, seed=step)
        expected = model(np.concatenate([states[id] for id in ids], 1), x)
        states |= zip(ids, np.split(expected.hn, len(ids), 1))
        y, counts = pool.push(ids, x)
        assert counts.tolist() == [1] * len(ids)
        assert_agree(y, expected.y, precision)
        if step % 2:
            assert pool.close(ids[:1])[0] is None
            del states[ids[0]]
            states[pool.open()] = starts[0]


def test_a_model_that_passes_its_state_in_and_out(device):
    model = lively(STEP, device=device, precision="f32")
    check_steps(model, model.pool(state={"h": "hn"}, capacity=3))


@needs_compiler
def test_generated_kernels_take_steps_on_the_host(tmp_path):
    model = lively(STEP, precision="f16")
    check_steps(model, pool_generated(model, tmp_path, state={"h": "hn"}, capacity=3), "f16")


def test_silero_pools_from_its_own_file(device):
    model = cgraph.compile(pretrained("silero_vad.onnx"), device=device, precision="f32").specialize(sr=16000)
    pool, audio = model.pool(state={"state": "stateN"}, capacity=4), 0.1 * normal(5, 3, 576)
    ids, state = [pool.open() for _ in range(3)], np.zeros((2, 3, 128), np.float32)
    for chunk in audio:
        expected, state = model(chunk, state)
        assert_agree(pool.push(ids, chunk)[0], expected, "f32")


def test_the_first_push_that_succeeds_fixes_the_other_dimensions(device):
    model = one_line("x: f32[N, T, F], gain: f32[N, F]", "cumsum(x, 1) * unsqueeze(gain, 1)", device=device)
    with pytest.raises(cgraph.InputError, match="any of `N`, `F` could count the rows"):
        model.pool("T", capacity=3)
    pool = model.pool("T", capacity=3, batch="N")
    a, b, unused = pool.open(gain=[1.0, 2.0]), pool.open(gain=[3.0, 4.0]), pool.open(gain=[1.0])
    with pytest.raises(cgraph.InputError, match=rf"`gain` of the stream {a} must be f32\[1, 3\] for one row"):
        pool.push([a], np.ones((1, 1, 3)))
    assert pool.push([a], np.ones((1, 1, 2)))[0].tolist() == [[[1, 2]]]
    assert pool.push([b, a], np.ones((2, 1, 2)))[0].tolist() == [[[3, 4]], [[2, 4]]]
    with pytest.raises(cgraph.InputError, match="`F` is 2 for every stream of this pool, found 3"):
        pool.push([a], np.ones((1, 1, 3)))
    assert pool.close([unused])[1].tolist() == [0]


@pytest.mark.parametrize("is_warm", [False, True])
def test_dimensions_that_only_the_open_names(is_warm, device):
    inputs = "x: f32[N, T, 2 * K], k: f32[N, K], j: f32[J]"
    model = one_line(inputs, "sum(x, 2) + sum(k, 1, keepdim=true) + sum(j)", device=device)
    pool = model.pool("T", capacity=2, batch="N")
    if is_warm:
        pool.warm_up(1, K=3, J=2)
    with pytest.raises(cgraph.InputError, match=r"`k` must be f32\[1, [K3]\] for one row"):
        pool.open(k=np.ones((7, 3)), j=np.ones(2))
    id = pool.open(k=np.ones(3), j=np.ones(2))
    assert [pool.push([id], np.ones((1, 1, 6)))[0].item() for _ in range(2)] == [11, 11]


def test_each_stream_makes_its_own_choice(device):
    expression = "cond(kind == 1, conv1d(x, 2, 3, 2), cumsum(slice(x, dim=1, stop=2), 2) * sum(kind))"
    model = one_line("x: f32[N, 4, T], kind: i64[]", expression, device=device, precision="f32")
    pool, x, kinds = model.pool("T", capacity=5), normal(4, 4, 9), [1, 2, 1, 3]
    assert pool.close([pool.open(kind=0)])[1].tolist() == [0]
    ids = [pool.open(kind=kind) for kind in kinds]
    pieces = [pool.push(ids, x[..., :2]), pool.push(ids, x[..., 2:], lengths=[7, 7, 3, 1]), pool.close(ids)]
    for row, (kind, length) in enumerate(zip(kinds, [9, 9, 5, 3])):
        result = np.concatenate([result[[row], :, : counts[row]] for result, counts in pieces], 2)
        assert_agree(result, model(x[[row], :, :length], kind), "f32")


@pytest.mark.parametrize("is_emulated", [False, pytest.param(True, marks=needs_compiler)])
def test_rows_may_bring_unequal_parts_of_a_slower_input(is_emulated, device, tmp_path):
    model = one_line("x: f32[N, T], z: f32[N, T // 2]", "slice(x, dim=1, start=1, step=2) + z", device=device)
    pool = (
        pool_generated(model, tmp_path, dim="T", capacity=2)
        if is_emulated and device == "cpu"
        else model.pool("T", capacity=2)
    )
    a, b = pool.open(), pool.open()
    assert pool.push([a], [[1]], np.zeros((1, 0)))[1].tolist() == [0]
    with pytest.raises(cgraph.InputError, match="`z` must have 2 frames for its longest row, found 1"):
        pool.push([a, b], np.ones((2, 3)), np.ones((2, 1)))
    result, counts = pool.push([a, b], [[2, 3, 4], [1, 2, 3]], [[10, 20], [30, np.nan]])
    assert result.tolist() == [[12, 24], [32, 0]] and counts.tolist() == [2, 1]


def test_a_push_that_names_a_slots_old_stream_leaves_the_new_one_alone(device):
    model, x = windowed(device=device), normal(1, 4, 9)
    pool = model.pool("T", capacity=1)
    pool.close([old := pool.open()])
    first, count = pool.push([new := pool.open()], x[..., :3])
    for ids in ([old], [new, new], [new] * 40):
        with pytest.raises(cgraph.InputError, match="the id"):
            pool.push(ids, np.full((len(ids), 4, 3), np.nan))
    assert_agree(np.concatenate([first[:, : count[0]], whole(pool, new, x[..., 3:])], 1), model(x), "f32")


def test_a_call_that_is_refused_changes_nothing(device):
    model, x = windowed(device=device), normal(1, 4, 9)
    pool = model.pool("T", capacity=2)
    closed, other = pool.open(), model.pool("T", capacity=2).open()
    pool.close([closed])
    a, b, two = pool.open(), pool.open(), normal(2, 4, 3)
    for message, call in {
        "the pool is full": pool.open,
        f"no open stream with the id {closed}": lambda: pool.push([a, closed], two),
        f"no open stream with the id {other}": lambda: pool.close([a, other]),
        "no open stream with the id -1": lambda: pool.close([a, -1]),
        f"the id {a} is given more than once": lambda: pool.push([a, a], two),
        "given 1 id, but 2 rows": lambda: pool.push([a], two),
        "`ids` must be a list of integers, found the shape": lambda: pool.close(a),
        "`ids` must be a list of integers: expected i64, found float64": lambda: pool.close([0.5]),
        "must be f32.N, 4, T.": lambda: pool.push([a, b], two[:, :3]),
        "from 0 to the chunk's 3 frames, found 4": lambda: pool.push([a, b], two, lengths=[1, 4]),
        "given 1 length, but 2 rows": lambda: pool.push([a, b], two, lengths=[1]),
        "has no input `gain`": lambda: pool.open(gain=1),
        "cannot be copied": lambda: copy.copy(pool),
    }.items():
        with pytest.raises(cgraph.InputError, match=message):
            call()
    assert pool.ids.tolist() == [a, b] and len({closed, a, b}) == 3
    assert pool.push([], two[:0])[0].shape == (0, 0, 5)
    assert_agree(whole(pool, a, x), model(x), "f32")


def test_a_push_that_fails_as_it_runs_changes_nothing(device, monkeypatch):
    model = one_line("x: i64[N, T]", "embedding(x, 5, 3) |> cumsum(1)", device=device)
    pool, x = model.pool("T", capacity=2), np.array([[1, 2, 3], [4, 0, 1]])
    ids, table = [pool.open(), pool.open()], pool._setup.table
    first, _ = pool.push(ids, x[:, :1])
    with pytest.raises(cgraph.InputError):
        pool.push(ids, [[1], [5]])

    def interrupted(*arguments, run=table.run):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(table, "run", interrupted)
        pool.push(ids, x)
    padded = np.pad(x[:, 1:], [(0, 0), (0, 1)], constant_values=-100)  # no index past a row's length is checked
    assert_agree(np.concatenate([first, pool.push(ids, padded, lengths=[2, 2])[0]], 1), model(x), "f32")


@pytest.mark.parametrize(
    ("inputs", "expression", "arguments", "message"),
    [
        ("x: f32[N, T]", "x - mean(x, 0, keepdim=true)", {}, "would not be independent"),
        ("x: f32[N, T]", "softmax(x, 1)", {}, "cannot stream along `T`"),
        ("x: f32[T, 4]", "relu(x)", {}, "add one with `batched` first"),
        ("x: f32[N, T], z: f32[T]", "x + z", {"batch": "N"}, "the input `z`, f32.T., has no row for each stream"),
        ("x: f32[N, T]", "cond(T - 3, x, -x)", {}, "fix what decides it with `specialize`"),
        ("x: f32[N, 1, T]", "conv1d(x, 1, 2, dilation=70000)", {}, "repeat within 65,536 frames"),
        ("x: f32[N, T]", "relu(x)", {"capacity": 0}, "`capacity` must be an integer from 1 to 16,777,216"),
        ("x: f32[N, T]", "relu(x)", {"batch": "T"}, "the dimension that streams"),
        ("x: f32[N, T]", "relu(x)", {"dim": "U"}, "has no dimension 'U'"),
        ("x: f32[N, T]", "relu(x)", {"dim": None}, "either a dimension"),
        ("x: f32[N, T]", "relu(x)", {"dim": None, "state": {"x": "z"}}, "has no output 'z' for a state"),
        ("x: f32[N, 2], h: f32[N, 1]", "x + h", {"dim": None, "state": {"h": "y"}}, r"its output `y` is f32\[1, 2\]"),
    ],
)
def test_what_cannot_be_pooled_is_refused(inputs, expression, arguments, message):
    model = one_line(inputs, expression)
    with pytest.raises(cgraph.Error, match=message):
        model.pool(**{"dim": "T", "capacity": 2} | arguments)


def test_any_thread_may_call_a_pool(device):
    model = windowed(device=device)
    pool, inputs = model.pool("T", capacity=6), [normal(1, 4, 9, seed=k) for k in range(30)]
    with ThreadPoolExecutor(6) as threads:
        for x, result in zip(inputs, threads.map(lambda x: whole(pool, pool.open(), x), inputs)):
            assert_agree(result, model(x), "f32")


def test_more_streams_close_at_once_than_one_launch_holds(device):
    model, x = windowed(device=device), normal(700, 4, 5)
    pool = model.pool("T", capacity=700)
    ids = [pool.open() for _ in x]
    assert_agree(np.concatenate([pool.push(ids, x)[0], pool.close(ids)[0]], 1), model(x), "f32")


def test_opening_and_closing_holds_no_more_memory():
    pool, sizes = windowed().pool("T", capacity=100), []
    tracemalloc.start()
    for _ in range(4):
        for _ in range(50):
            pool.close([pool.open() for _ in range(100)])
        gc.collect()  # which also empties Python's free lists
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 10_000  # a byte a stream


def test_after_warming_up_no_mix_of_rows_builds_anything(device, monkeypatch):
    model, rng = windowed(device=device), np.random.default_rng(0)
    pool, x = model.pool("T", capacity=70), normal(1, 4, 9)
    waiting = pool.open()
    first, count = pool.push([waiting], x[..., :3])
    pool.warm_up(3)
    builders = ["cpu.Routine.__init__", "backends.Backends.pooling"]
    if device == "cuda":
        builders = ["cuda.planner.Planner.executable", "cuda.context.Context.capture"]
    with monkeypatch.context() as patch:
        for builder in builders:
            patch.setattr(f"cgraph.runtime.{builder}", None)
        for rows in range(1, 70, 3):
            ids = [pool.open() for _ in range(rows)]
            pool.push(ids, normal(rows, 4, 3), lengths=rng.integers(4, size=rows))
            pool.push(ids, normal(rows, 4, 3))
            pool.close(ids)
    assert_agree(np.concatenate([first[:, : count[0]], whole(pool, waiting, x[..., 3:])], 1), model(x), "f32")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=gpu)])
def test_results_are_of_the_library_of_the_chunks(place):
    model, x = windowed(device=place), torch.randn(3, 4, 7, device=place)
    pool = model.pool("T", capacity=3)
    ids = torch.tensor([pool.open() for _ in x])
    result = torch.cat([pool.push(ids, x)[0], pool.close(ids)[0]], 1)
    assert result.device == x.device
    assert_agree(result.cpu().numpy(), model(x).cpu().numpy(), "f32")


@gpu
def test_pushes_of_arrays_on_the_card_take_a_shortcut_that_changes_nothing(monkeypatch):
    model, x = windowed(device="cuda"), torch.randn(3, 4, 31, device="cuda")
    pool, stream = model.pool("T", capacity=4), model.stream("T")
    ids, chunks = [pool.open() for _ in x], [chunk.contiguous() for chunk in x.split(2, 2)]
    pieces = [(pool.push(ids, chunk)[0], stream.push(chunk)) for chunk in chunks[:8]]
    for wrong in ([ids[0]] * 3, ids[:2], [-1, *ids[1:]]):
        with pytest.raises(cgraph.InputError, match="id"):
            pool.push(wrong, chunks[0])
    with monkeypatch.context() as patch:
        patch.setattr("cgraph.runtime.cuda.call.Operands.__init__", None)
        pieces += [(pool.push(ids, chunk)[0], stream.push(chunk)) for chunk in chunks[8:-1]]
    pieces += [(pool.push(ids, chunks[-1])[0], stream.push(chunks[-1])), (pool.close(ids)[0], stream.flush())]
    for own in zip(*pieces):
        assert_agree(torch.cat(own, 1).cpu().numpy(), model(x).cpu().numpy(), "f32")


def test_tuning_needs_a_gpu():
    model = windowed()
    for tune in (lambda: model.pool("T", capacity=4).tune(2, rows=4), lambda: model.stream("T").tune(2, N=1)):
        with pytest.raises(cgraph.DeviceError, match="tuning needs a GPU"):
            tune()


@gpu
def test_tuning_reaches_pools_and_streams():
    model, x = windowed(device="cuda", precision="f16"), normal(1, 4, 6)
    pool, stream, expected = model.pool("T", capacity=40), model.stream("T"), model(x)
    assert "the best of" in pool.tune(2, rows=10) and "the best of" in stream.tune(2, N=1)
    assert_agree(whole(pool, pool.open(), x), expected, "f16")
    assert_agree(np.concatenate([*map(stream.push, np.split(x, 3, 2)), stream.flush()], 1), expected, "f16")


@gpu
def test_whole_runs_streams_and_pools_share_their_weights():
    from cgraph.runtime.cuda.device.memory import Memory

    model, x = one_line("x: f32[N, T, 2048]", "linear(x, 2048)", device="cuda", precision="f16"), normal(16, 1, 2048)
    model(x)
    before, stream, pool = Memory.held, model.stream("T"), model.pool("T", capacity=16)
    stream.push(x)
    pool.push([pool.open() for _ in x], x)
    assert Memory.held - before < model.weights["linear_0.weight"].nbytes / 2


def test_a_stream_with_a_bad_index_can_be_discarded(device):
    model = one_line("i: i64[N, T]", "embedding(slice(i, dim=1, stop=3), 4, 2)", device=device)
    pool = model.pool("T", capacity=1)
    pool.push([id := pool.open()], [[9]])
    for _ in range(2):
        with pytest.raises(cgraph.InputError, match="found 9"):
            pool.close([id])
        with contextlib.suppress(cgraph.InputError):
            pool.push([id], [[1, 1, 1]])
    assert pool.close([id], discard=True)[1].tolist() == [0]
    pool.open()


def test_closes_with_the_same_sizes_share_a_graph():
    model = one_line("x: f32[N, T]", "slice(x, dim=1, start=T // 4 * 4)")
    pool = model.pool("T", capacity=1)
    for frames in range(100, 120):
        pool.push([id := pool.open()], x := np.arange(frames * 1.0)[None])
        assert np.array_equal(pool.close([id])[0], model(x))
    assert pool._setup.driver._ending.cache_info().misses == 4


def test_warming_up_a_program_for_which_zero_is_a_bad_index(device):
    pool = one_line("i: i64[N, T]", "embedding(i - 1, 3, 2)", device=device).pool("T", capacity=2)
    pool.warm_up(1)
    assert pool.push([pool.open()], [[1]])[1].tolist() == [1]


@pytest.mark.parametrize("frames", ["x", "slice(x, dim=0, start=-2)"])
def test_each_stream_brings_its_own_recurrent_weights(frames):
    model = one_line("x: f32[T, N, 4], a: f32[9, 4], b: f32[9, 3]", f"gru({frames}, 3, weight=[a, b], bias=false)")
    pool, normal = model.pool("T", capacity=2), np.random.default_rng(0).standard_normal
    x, weights = normal((3, 2, 4)), [{"a": normal((9, 4)), "b": normal((9, 3))} for _ in range(2)]
    ids = [pool.open(**each) for each in weights]
    results = np.concatenate([rows[: counts[0]] for rows, counts in (pool.push(ids, x), pool.close(ids))])
    for row, each in enumerate(weights):
        np.testing.assert_allclose(results[:, [row]], model(x[:, [row]], **each), atol=1e-5)


def test_a_large_chunk_from_the_host(device):
    pool = one_line("x: f32[N, T, 1000]", "x * 2", device=device).pool("T", capacity=50)
    ids = [pool.open() for _ in range(50)]
    for seed in range(3):
        x = np.random.default_rng(seed).random((50, 47, 1000), np.float32)
        assert np.array_equal(pool.push(ids, x)[0], x * 2)

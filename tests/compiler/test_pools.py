"""Whoever else opens, pushes, pauses or closes, each stream of a pool equals its own whole run."""

import numpy as np
import pytest
from support import EXAMPLES, normal, several
from support.host_kernels import needs_compiler, pool_generated
from support.random_networks import Network, assert_agree, gpu_options, lively, network, resizing
from test_streams import BY_LENGTH, DUAL_PATH

import cgraph

gpu = pytest.mark.gpu


def served(pool, inputs, rng, sizes, time=2, rows=0):
    """Runs each input as a stream, on a random schedule. Gives each one's pieces, as (results, counts) of one row.

    What a row does not bring is NaN.
    """
    waiting, open, pieces = [*enumerate(inputs)], {}, [[] for _ in inputs]

    def record(ids, given):
        results, counts = map(several, given)
        for row, id in enumerate(ids):
            pieces[open[id][0]].append((row, results, [count[row] for count in counts]))

    while waiting or open:
        while waiting and len(open) < pool.capacity and rng.random() < 0.6:
            open[pool.open()] = waiting.pop()
        ids, size = [id for id in rng.permutation([*open]).tolist() if rng.random() < 0.7], rng.choice(sizes)
        wanted = [size if rng.random() < 0.8 else rng.integers(size + 1) for _ in ids]
        cuts = [np.split(open[id][1], [frames], time) for id, frames in zip(ids, wanted)]
        if ids:
            lengths = [chunk.shape[time] for chunk, _ in cuts]
            widths = [[(0, (size - n) * (axis == time)) for axis in range(inputs[0].ndim)] for n in lengths]
            padded = [np.pad(chunk, each, constant_values=np.nan) for (chunk, _), each in zip(cuts, widths)]
            record(ids, pool.push(ids, np.concatenate(padded, rows), lengths=lengths))
        open |= {id: (open[id][0], rest) for id, (_, rest) in zip(ids, cuts)}
        if done := [id for id in ids if not open[id][1].shape[time] and rng.random() < 0.6]:
            record(done, pool.close(done))
            for id in done:
                del open[id]
    assert not len(pool.ids)
    return pieces


def joined(pieces, time=2, rows=0):
    """The first output's real frames joined, and then any others, which come only at the close."""
    *pushes, (row, last, _) = pieces
    whole, frames = [each.take([row], rows) for each in last], []
    assert all(each is None for _, results, _ in pushes for each in results[1:])
    if all(results[0] is None for _, results, _ in pushes):
        return whole
    for row, (result, *_), (count, *_) in pieces:
        real, rest = np.split(result.take([row], rows), [count], time)
        assert not rest.any()
        frames += [real] * bool(count)
    return [np.concatenate(frames or [real], time), *whole[1:]]


def check(net, seed, lengths, sizes, start=lambda model: model.pool("T", capacity=4), **options):
    """One stream of each length, and between them one of NaN, whose slot others then take."""
    rng, model, reference = np.random.default_rng(seed), net.compile(**options), net.compile(precision="f64")
    inputs = [normal(1, net.channels, length, seed=k).astype(np.float16) for k, length in enumerate(lengths)]
    streams = served(start(model), [*inputs, np.full_like(inputs[-1], np.nan)], rng, sizes)
    for x, pieces in zip(inputs, streams):
        try:
            expected = several(reference(x))
        except cgraph.InputError:
            assert not any(pieces[-1][2]), "a stream that is too short gets no more"
            continue
        results = joined(pieces)
        if not expected[0].size:  # the other sizes of an empty piece are those of the longest row
            results[0] = results[0].reshape(expected[0].shape)
        assert_agree(results, expected, options["precision"], f"T = {x.shape[2]}\n{net.source()}")


@pytest.mark.rounds(60)
def test_each_stream_equals_its_whole_run(round):
    sizes = [[1], [2, 3], [0, 1, 7], [4, 30]][round % 4]
    check(network(round, streams=True), round, [0, 1, 2, 5, 11, 24, 25, 41, 70], sizes, precision="f64")


def test_any_resizing_that_streams_pools_or_is_refused():
    pooled = 0
    for seed in range(80):
        try:
            check(resizing(seed), seed, [0, 1, 3, 4, 8, 30, 37], [1, 5], precision="f64")
            pooled += 1
        except cgraph.Error as refusal:
            if not (isinstance(refusal, cgraph.CompileError) or "cannot stream along" in str(refusal)):
                raise
    assert pooled > 25


@pytest.mark.parametrize("expression", BY_LENGTH)
def test_sizes_that_depend_on_the_length(expression):
    check(Network(4, f"x = {expression}", None), 0, [1, 2, 3, 6, 15], [1, 3], precision="f32")


@needs_compiler
@pytest.mark.rounds(4)
def test_generated_kernels_pool_on_the_host(round, tmp_path):
    def start(model):
        return pool_generated(model, tmp_path, best=round % 2, dim="T", capacity=3)

    check(network(100 + round, streams=True), round, [14, 23, 27], [6], start, precision="f16")


@gpu
@pytest.mark.parametrize("seed", range(200, 225))
def test_each_stream_equals_its_whole_run_on_a_gpu(seed):
    check(network(seed, streams=True), seed, [3, 20, 21, 33, 40], [1 + seed % 6], **gpu_options(seed))


@pytest.mark.parametrize("seed", [None, *(pytest.param(seed, marks=gpu) for seed in range(5))])
def test_a_dual_path_network(seed):
    check(DUAL_PATH, 0, [9, 20, 21], [4], **{"precision": "f64"} if seed is None else gpu_options(seed))


@pytest.mark.parametrize(
    ("name", "shape", "times", "rows"),
    [("enhance", (1, 1, 7, 161), (2, 2), 0), ("keyword", (1, 80, 25), (2, 0), 1), ("vad", (1, 9, 576), (1, 1), 0)],
)
def test_the_examples_pool(name, shape, times, rows, device):
    precision = "f16" if device == "cuda" else "f32"
    model = lively((EXAMPLES / f"{name}.cgraph").read_text(), device=device, precision=precision)
    reference = cgraph.compile_source(model.source, weights=model.weights, device="cpu")
    model, reference = (each.batched() if name == "vad" else each for each in (model, reference))
    inputs = [normal(*shape, seed=seed).astype(np.float16) for seed in range(40 if device == "cuda" else 5)]
    pool = model.pool("T", capacity=len(inputs) - 2)
    for x, pieces in zip(inputs, served(pool, inputs, np.random.default_rng(0), [2], times[0])):
        assert_agree(joined(pieces, times[1], rows), reference(x), precision)

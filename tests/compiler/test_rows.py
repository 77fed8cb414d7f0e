"""Row kernels: how teams share rows of every layout and length, whole or in pieces."""

import numpy as np
import pytest
from support import assert_close, normal, one_line
from support.host_kernels import needs_compiler, run_generated

import cgraph
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.teams import Phase, Rows

# Each works along time, which is axis 2.
ALONG_TIME = {
    "mean": "mean(x * 2, 2) + 1",
    "amax": "amax(x, [1, 2], true)",
    "argmax": "argmax(round(x), 2)",
    "topk": "argsort(round(x), 2, true, k=2)",
    "softmax": "softmax(x, 2)",
    "log_softmax": "log_softmax(x, 2)",
    "instance_norm": "instance_norm(x, affine=true, init=uniform(1, 2)) + x",
    "group_norm": "group_norm(x, maximum(size(x, 1) // 4, 1), init=uniform(1, 2))",
    "cumsum": "cumsum(x, 2)",
    "matrix by vector": "matmul(x, permute(slice(x, 1, 2, 3), [0, 2, 1]))",
    "vector by matrix": "matmul(slice(x, 1, 2, 3), permute(x, [0, 2, 1])) * 2",
    "avg_pool": "avg_pool1d(x, 600, 500, 300, ceil_mode=true, count_include_pad=false)",
    "max_pool": "pad(x, [0, 70]) |> max_pool1d(70, 64)",
}
# The input's type, and whether its channels are last. A fixed length lets a thread load several frames at once.
LAYOUTS = {
    "frames": ("f32[N, T, 16]", True),
    "odd frames": ("f32[N, T, 3]", True),
    "sequence": ("f32[N, 3, T]", False),
    "fixed sequence": ("f32[N, 3, {length}]", False),
}


def model_and_input(calls, layout, length, batch=2, **options):
    type, last = LAYOUTS[layout]
    names = ", ".join(f"y{k}" for k in range(len(calls)))
    body = "\n".join(f"y{k} = {call}" for k, call in enumerate(calls))
    moved = f"x = permute(given, {[0, 2, 1] if last else [0, 1, 2]})"
    source = f"graph g(given: {type.format(length=length)}) -> ({names}) {{ {moved}\n{body} }}"
    x = normal(batch, 16 if "16" in type else 3, length)
    return cgraph.compile_source(source, seed=0, **options), x.swapaxes(1, 2).copy() if last else x


def spoiled(x, layout):
    """A copy whose first sample has NaN, infinity, and a long stretch of -inf, each in a channel of its own."""
    x = x.copy()
    rows = x[0].T if LAYOUTS[layout][1] else x[0]
    rows[0, -1], rows[1, rows.shape[1] // 2], rows[2, : rows.shape[1] * 2 // 3] = np.nan, np.inf, -np.inf
    return x


def check(run, layout, length, batch, tolerance, **options):
    calls = list(ALONG_TIME.values())
    model, x = model_and_input(calls, layout, length, batch, **options)
    reference, _ = model_and_input(calls, layout, length, batch, **options | {"device": "cpu"})
    for given in (x, spoiled(x, layout)):
        given = given.astype(model.inputs["given"].dtype.numpy)
        for name, result, expected in zip(ALONG_TIME, run(model, given), reference(given), strict=True):
            assert_close(result, expected, 0 if name in ("argmax", "topk") else tolerance, name)


@needs_compiler
@pytest.mark.parametrize(("block", "length"), [(1, 20_000), (64, 1204), (256, 44)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_teams_share_rows_on_the_host(layout, block, length, tmp_path):
    def run(model, x):
        return run_generated(model, [x], tmp_path, block=block)

    check(run, layout, length, 2, 2e-5, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 2e-5), ("f16", 2e-3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_teams_share_rows_on_the_card(layout, precision, tolerance):
    shapes = [(3, 40_008)] if "fixed" in layout else [(1, 2), (700, 7), (37, 100), (5, 1500), (2, 40_001)]
    for batch, length in shapes:
        check(lambda model, x: model(x), layout, length, batch, tolerance, device="cuda", precision=precision)


@needs_compiler
def test_a_large_mean_costs_the_variance_no_digits(device, tmp_path):
    x = normal(1, 2, 100_000) + np.linspace(1000, 1010, 100_000, dtype=np.float32)
    model, exact = one_line("x: f32[N, 2, T]", "group_norm(x, 1)", device=device), x.astype(np.float64)
    result = run_generated(model, [x], tmp_path)[0] if device == "cpu" else model(x)
    assert_close(result, (exact - exact.mean()) / exact.std(), 2e-5)
    assert abs(result.std(dtype=np.float64) - 1) < 1e-5


@pytest.mark.parametrize(
    ("dims", "phases"),
    [({"N": 1, "T": 4000}, [Phase.MEASURE, Phase.MERGE]), ({"N": 4000, "T": 10}, [Phase.WHOLE])],
)
def test_only_long_rows_are_cut(dims, phases):
    program = one_line("x: f16[N, 64, T]", "group_norm(x, 1)")._program.with_dims(dims)
    (rows,) = leaves(program.kernels, Rows)
    assert [teams.phase for teams in rows.launches()] == phases

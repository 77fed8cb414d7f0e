"""`Model.profile`, and the work that it counts."""

import pickle

import numpy as np
import pytest
import torch
from support import EXAMPLES, command, normal, one_line
from support.cells import Layer
from torch.utils.flop_counter import FlopCounterMode
from twins import SUITE

import cgraph
from cgraph.compiler.ir.sizes import evaluate
from cgraph.runtime.records import KernelTime
from cgraph.runtime.reports.profile import Profile

NETWORK = """graph g(x: f32[N, 8, T]) -> (y) {
  a = x |> conv1d(16, 3, padding=1) |> relu
  y = a |> rearrange("n c t -> t n c") |> lstm(32)
    |> log_softmax(dim=-1)
}"""


def test_it_names_lines_and_counts_work(device):
    profile = cgraph.compile_source(NETWORK, device=device).profile(x=normal(2, 8, 50))
    found = {kernel.operations[0]: kernel for kernel in profile.kernels}
    assert [found[name].lines for name in ("conv1d", "lstm", "log_softmax")] == [(2,), (3,), (4,)]
    assert [found[name].flops for name in ("conv1d", "lstm")] == [2 * 100 * 16 * 8 * 3, 2 * 100 * 128 * (16 + 32)]
    assert found["log_softmax"].bytes == 2 * 100 * 32 * 4
    assert profile.startswith("g(N=2, T=50) on ") and "log_softmax" in profile
    assert ("of limit" in profile) == (found["lstm"].floor is not None) == (device != "cpu")


@pytest.mark.gpu
def test_it_tells_the_two_limits_apart():
    model = one_line("x: f16[N, 2048]", "x |> linear(2048) |> softmax(-1)", device="cuda")
    assert [kernel.limit for kernel in model.profile(normal(2048, 2048)).kernels] == ["arithmetic", "memory"]
    assert model.profile(normal(0, 2048)).seconds == 0


def test_the_table():
    product = KernelTime(
        ("linear", "relu"), (3, 4), (("copy", 1e-5), ("engine", 2e-5)), 2 * 10**9, 10**6, 0, 3e-6, "arithmetic"
    )
    profile = Profile.of(
        "g() on cuda:0", [product, KernelTime(("exp",), (5,), (("map", 1e-5),), 0, 10**7, 0, 5e-6, "memory")], {}
    )
    assert profile.splitlines() == [
        "g() on cuda:0: 40.0 µs, over a floor of 8.0",
        "",
        "kernel  lines      µs  share  GFLOP     MB  floor µs  of limit",
        "     0    3,4    30.0    75%  2.000   1.00       3.0       10%  arithmetic  linear + relu",
        "               (10.0)                                                         copy",
        "               (20.0)                                                         engine",
        "     1      5    10.0    25%  0.000  10.00       5.0       50%      memory  exp",
        "                                                                              map",
    ]
    assert pickle.loads(pickle.dumps(profile)).kernels == profile.kernels


def lowered_flops(model, **dims):
    return 2 * evaluate(sum(kernel.multiply_adds for kernel in model._program.kernels), dims)


@pytest.mark.parametrize(("name", "dims"), [("keyword", {"N": 2, "T": 9}), ("ocr", {"N": 2, "W": 16})])
def test_flops_agree_with_pytorch(name, dims):
    model = cgraph.compile(EXAMPLES / f"{name}.cgraph", device="cpu")
    x = np.zeros([evaluate(size, dims) for size in next(iter(model.inputs.values())).shape])
    with FlopCounterMode(display=False) as counter:
        SUITE[name][0]().double().eval()(torch.from_numpy(x))
    assert sum(k.flops for k in model.profile(x).kernels) == lowered_flops(model, **dims) == counter.get_total_flops()


def test_flops_of_a_cell_and_a_transpose():
    layer = Layer("minimal", 8, bidirectional=True, batch_first=True)
    model, expected = layer.compile(), 2 * 5 * 3 * 2 * (2 * 8 * 20)
    assert (
        sum(k.flops for k in model.profile(*layer.inputs(5, 3)).kernels) == lowered_flops(model, T=5, N=3) == expected
    )
    assert lowered_flops(one_line("x: f32[2, 4, 7]", "conv_transpose1d(x, 6, 3, stride=2)")) == 2 * 14 * 4 * 6 * 3


def test_the_command_takes_files_or_dimensions(tmp_path):
    def run(*inputs):
        return command("profile", tmp_path / "g.cgraph", *inputs, "--device", "cpu")

    (tmp_path / "g.cgraph").write_text(NETWORK)
    np.save(tmp_path / "x.npy", normal(3, 8, 4))
    assert run("N=3", "T=5").output.startswith("g(N=3, T=5) on cpu")
    assert run(f"x={tmp_path / 'x.npy'}").output.startswith("g(N=3, T=4) on cpu")
    for inputs, complaint in [
        (["N=3"], "a value for `T`"),
        (["N=1", "Q=2"], "no dimension `Q`"),
        (["N=2", "T=1e3"], "'T' needs a size"),
    ]:
        assert run(*inputs).exit_code and complaint in run(*inputs).output

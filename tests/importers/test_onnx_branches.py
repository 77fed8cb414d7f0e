"""ONNX's `If`: only the branch that is taken may reject a call, and if the host knows which that is, only it runs."""

import numpy as np
import pytest
import torch
from support import normal, operations
from support.onnx_models import assert_same, by_runtime, exported, imported, parsed

import cgraph

HEAD = "g (float[N, 2, T] x, int64 mode, int64[N] k) => (float[] y)"
CONSTANTS = {"long": normal(3, 2, 9), "short": normal(3, 2, 2), "two": 2, "eight": 8, "zero": np.float32(0)}
CONSTANTS |= {"first": [0], "last": [2], "four": [4], "six": [6], "w": normal(1, 2, 2), "r": normal(1, 2, 2, seed=1)}
CONDITIONS = {
    "input": "c = Equal(mode, two)",
    "size": "s = Shape(x) t = Gather(s, two) c = Greater(t, eight)",
    "data": "m = ReduceMean<keepdims = 0>(x) c = Greater(m, zero)",
}


def choice(condition, then, otherwise):
    branches = f"then_branch = a () => (float[] p) {{ {then} }}, else_branch = b () => (float[] q) {{ {otherwise} }}"
    model = parsed(f"{HEAD} {{ {CONDITIONS[condition]} y = If(c) <{branches}> }}", **CONSTANTS)
    model.graph.output[0].ClearField("type")
    for graph in (each.g for each in model.graph.node[-1].attribute):
        graph.output[0].ClearField("type")
    return model


def call(taken, steps, index=0):
    """Inputs for which the conditions on the input and on the data are `taken`."""
    return normal(3, 2, steps) + (3 if taken else -3), np.array(2 if taken else 5), np.array([1, index, 1])


def assert_like_runtime(model, original, inputs):
    """It gives what ONNX Runtime gives, and rejects what that rejects."""
    try:
        expected = by_runtime(original, *inputs)
    except Exception:
        with pytest.raises(cgraph.InputError):
            model(*inputs)
    else:
        assert_same(model(*inputs), expected, context=model.source)


POOLED = "ReduceMax<axes = [2]>"
BRANCHES = {
    "sizes that differ": ("p = Conv(x, long)", "q = Conv(x, short)"),
    "one size": (f"u = Conv(x, long) p = {POOLED}(u)", f"v = Conv(x, short) q = {POOLED}(v)"),
    "indices": ("p = Gather<axis = 2>(x, k)", "v = Neg(k) e = Mul(v, k) f = Sub(e, e) q = Gather<axis = 2>(x, f)"),
    "a slice that the other would fix": ("p = Conv(x, long)", "q = Slice(x, first, six, last)"),
    "lengths": (
        "u = Transpose<perm = [2, 0, 1]>(x) n = Cast<to = 6>(k) o, h = RNN<hidden_size = 2>(u, w, r, , n) p = Neg(h)",
        "v = ReduceMax<axes = [2], keepdims = 0>(x) q = Unsqueeze(v, first)",
    ),
    "nested, by the data": (
        """o = Conv(x, long) i = ReduceMean<keepdims = 0>(o) d = Less(i, zero) p = If(d) <
            then_branch = e () => (float[A, B, C] u) { u = Conv(x, short) },
            else_branch = f () => (float[A, B, C] v) { v = Neg(o) }>""",
        "q = Conv(x, short)",
    ),
    "nested, and only measured": (
        """i = ReduceMax<keepdims = 0>(k) d = Less(i, eight) o = If(d) <
            then_branch = e () => (float[A, B, C] u) { u = Conv(x, long) },
            else_branch = f () => (float[A, B, C] v) { v = Conv(x, short) }>
        j = Shape(o) p = ConstantOfShape(j)""",
        "q = Neg(x)",
    ),
    "nested": (
        """i = Shape(x) j = Gather(i, two) d = Less(j, eight) p = If(d) <
            then_branch = e () => (float[A, B, C] u) { u = Conv(x, short) },
            else_branch = f () => (float[A, B, C] v) { v = Conv(x, long) }>""",
        "q = Gather<axis = 2>(x, four)",
    ),
}


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("branches", BRANCHES)
def test_only_the_branch_that_is_taken_rejects_a_call(branches, condition, device):
    original = choice(condition, *BRANCHES[branches])
    model = imported(original, device=device)
    again = cgraph.compile_source(model.dump(), weights=model.weights, device="cpu")
    for taken in (True, False):
        for steps, index in ((12, 3), (4, 2), (1, 0), (8, 20), (9, 20)):
            assert_like_runtime(model, original, call(taken, steps, index))
        assert_like_runtime(again, original, call(taken, 12, 3))


@pytest.mark.parametrize(("condition", "both"), [("input", False), ("size", False), ("data", True)])
def test_a_condition_that_the_host_knows_runs_one_branch(condition, both):
    model = imported(choice(condition, "p = Exp(x)", "q = Tanh(x)"))
    assert ("where" in operations(model)) == both
    for taken, steps in ((True, 12), (False, 4)):
        ran = {name for kernel in model.profile(*call(taken, steps)).kernels for name in kernel.operations}
        assert ran & {"exp", "tanh"} == ({"exp", "tanh"} if both else {"exp" if taken else "tanh"})


def test_the_host_does_not_compute_a_condition_on_data_if_both_branches_suit_the_call():
    model = imported(choice("data", *BRANCHES["one size"]))
    assert [model.profile(*call(True, steps)).dims["K"] for steps in (9, 12)] == [0, 0]
    with pytest.raises(cgraph.InputError, match="K = 1"):
        model(*call(True, 4))


def test_a_choice_is_saved(device, tmp_path):
    original = choice("input", *BRANCHES["sizes that differ"])
    imported(original).save(tmp_path / "saved.safetensors")
    model = cgraph.load(tmp_path / "saved.safetensors", device=device)
    for inputs in (call(True, 12), call(False, 4), call(True, 4)):
        assert_like_runtime(model, original, inputs)


@pytest.mark.parametrize("condition", ["input", "size"])
@pytest.mark.parametrize("taken", [True, False])
def test_specializing_leaves_one_branch(condition, taken):
    original, (x, mode, k) = choice(condition, *BRANCHES["sizes that differ"]), call(taken, 12 if taken else 4)
    model = imported(original).specialize(mode=mode, T=x.shape[2])
    assert operations(model) == ["conv1d"] and len(model.weights) == 1
    assert_same(model(x, k), by_runtime(original, x, mode, k))


def test_a_choice_between_sizes_can_bound_a_slice():
    text = """g (float[T] x, bool c) => (float[A] y) {
        n = If(c) <then_branch = a () => (int64[1] p) { p = Identity(four) },
                   else_branch = b () => (int64[1] q) { q = Shape(x) }>
        y = Slice(x, first, n)
    }"""
    original = parsed(text, first=[0], four=[4])
    model = imported(original)
    for inputs in ((normal(steps), np.array(c)) for steps in (2, 7) for c in (True, False)):
        assert_like_runtime(model, original, inputs)


def test_a_branch_that_suits_no_call_is_rejected_only_if_it_is_taken():
    original = choice("input", "p = Conv(x, long)", "q = Conv(x, short)")
    original.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 4
    model = imported(original)
    assert_same(model(*call(False, 4)), by_runtime(original, *call(False, 4)))
    with pytest.raises(cgraph.InputError, match="takes a branch that cannot take the sizes"):
        model(*call(True, 4))


def test_branches_of_different_ranks_are_refused():
    with pytest.raises(cgraph.CompileError, match=r"(?s)its branches give.*export it with the condition fixed"):
        imported(choice("input", "p = Neg(x)", "q = Unsqueeze(x, first)"))


class PadsIfNeeded(torch.nn.Module):
    def forward(self, x):
        if x.size(1) % 8 != 0:
            x = torch.nn.functional.pad(x, [0, 8 - x.size(1) % 8])
        return x.reshape(x.size(0), -1, 8).sum(2)


def test_a_scripted_module_pads_only_if_needed(device):
    original = exported(torch.jit.script(PadsIfNeeded()), [torch.ones(2, 21)], [{0: "N", 1: "T"}])
    model = imported(original, device=device)
    for steps in (21, 32, 1):
        assert_like_runtime(model, original, [normal(3, steps)])


def test_each_of_many_levels_pads_only_if_needed(device):
    level = """s{k} = Shape<start = 2>(v{k}) r{k} = Mod(s{k}, two) c{k} = Cast<to = 9>(r{k}) u{k} = If(c{k}) <
        then_branch = a () => (float[A, B, C] p) {{ p = Pad(v{k}, pads) }},
        else_branch = b () => (float[A, B, C] q) {{ q = Identity(v{k}) }}>
        v{next} = Conv<strides = [2]>(u{k}, w)"""
    body = " ".join(level.format(k=k, next=k + 1) for k in range(7))
    original = parsed(
        f"g (float[N, 1, T] v0) => (float[D, E, F] v7) {{ {body} }}", two=2, pads=[0] * 5 + [1], w=normal(1, 1, 2)
    )
    model = imported(original, device=device)
    for steps in (1, 77, 256):
        assert_same(model(normal(2, 1, steps)), by_runtime(original, normal(2, 1, steps)))

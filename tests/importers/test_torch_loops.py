"""Python loops, which `from_torch` turns into cells if their steps are alike."""

import pytest
import torch
from support import assert_close, kernels, several
from support.loops import ALIKE, UNLIKE, Parts
from torch.export import Dim
from twins import lively

import cgraph
from cgraph.compiler.checker.program import check
from cgraph.compiler.recurrence.scan import Scan
from cgraph.grammar.text import Source

DYNAMIC = [{0: Dim("T"), 1: Dim("N")}]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def imported(module, shape=(5, 2, 4), dynamic=DYNAMIC, **options):
    return cgraph.from_torch(module, randn(*shape), dynamic, **{"device": "cpu", "precision": "f32"} | options)


def assert_agrees(model, module, *shapes):
    for shape in shapes:
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves(module(randn(*shape)))
        for result, wanted in zip(several(model(randn(*shape))), expected, strict=True):
            assert result.dtype == wanted.dtype
            assert_close(result, wanted, 1e-4, model.source)


def calls_of_cells(model):
    return sum(isinstance(node.op, Scan) for node in check(Source(model.source)))


@pytest.mark.parametrize("name", ALIKE)
def test_a_loop_of_like_steps_is_a_cell_of_any_length(name, device):
    loop, cells, count = ALIKE[name]
    model = imported(module := lively(Parts(loop)), device=device)
    assert calls_of_cells(model) == cells, model.source
    assert_agrees(model, module, (1, 3, 4), (2, 1, 4), (11, 4, 4))
    if count:
        fast = cgraph.compile_source(model.source, device="cpu")
        assert [each for each in kernels(fast) if each != "output"] == ["step"] and "1. resident kernel" in fast.dump(
            "kernels"
        ), model.source


@pytest.mark.parametrize("name", ALIKE)
def test_a_loop_of_a_fixed_length_is_a_cell_too(name):
    loop, cells, _ = ALIKE[name]
    model = imported(module := lively(Parts(loop)), (6, 1, 4), None)
    assert calls_of_cells(model) == cells, model.source
    assert_agrees(model, module, (6, 1, 4))


@pytest.mark.parametrize("name", UNLIKE)
def test_a_loop_whose_steps_differ_is_refused_at_a_dynamic_length(name):
    loop, reason = UNLIKE[name]
    with pytest.raises(cgraph.CompileError, match=rf"(?s)E0301.*{reason}.*loops\.py:\d+.*help: .*fixed"):
        imported(Parts(loop), (3, 2, 4))


@pytest.mark.parametrize("name", UNLIKE)
def test_a_loop_whose_steps_differ_is_right_at_a_fixed_length(name):
    module = lively(Parts(UNLIKE[name][0]))
    assert_agrees(imported(module, (7, 2, 4), None), module, (7, 2, 4))

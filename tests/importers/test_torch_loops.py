"""Python loops, which `from_torch` turns into cells if their steps are alike."""

import re

import pytest
import torch
from cell_twins import TWINS
from support import EXAMPLES, assert_close, kernels, several
from support.loops import ALIKE, UNLIKE, Parts
from support.random_loops import random_loop
from torch import nn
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
            assert_close(result, wanted.detach(), 1e-4, model.source)


def calls_of_cells(model):
    return sum(isinstance(node.op, Scan) for node in check(Source(model.source)))


@pytest.mark.parametrize("name", ALIKE)
def test_a_loop_of_like_steps_is_a_cell_of_any_length(name, device):
    loop, cells, is_alone = ALIKE[name]
    model = imported(module := lively(Parts(loop)), device=device)
    assert calls_of_cells(model) == cells, model.source
    assert_agrees(model, module, (1, 3, 4), (2, 1, 4), (11, 4, 4))
    if is_alone:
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


@pytest.mark.rounds(12)
def test_a_random_loop_is_right_at_every_length_or_refused(round):
    for seed in range(3 * round, 3 * round + 3):
        loop, source, is_alike = random_loop(seed)
        module = lively(Parts(loop))
        if seed % 3 == 0:
            assert_agrees(imported(module, (10, 2, 4), None), module, (10, 2, 4))
            continue
        try:
            model = imported(module)
        except cgraph.CompileError as error:
            assert not is_alike and "a loop of dynamic length cannot be a cell" in str(error), source
        else:
            assert_agrees(model, module, (2, 1, 4), (3, 2, 4), (12, 3, 4))


@pytest.mark.parametrize("name", TWINS)
def test_a_loop_launches_what_the_written_cell_does(name):
    def launches(model):
        """The steps of each kernel's first alternative, and how many ways there are to run the last."""
        text = model.dump("kernels")
        firsts = (re.sub(r" \(.*", "", each) for each in re.findall(r"^  1\. [^:]*: (.*)", text, re.MULTILINE))
        return "; ".join(firsts).count(";"), re.findall(
            r"^  \d\. ([^:]*)", text.rpartition("\nkernel ")[2], re.MULTILINE
        )

    width, shape = (
        (8, (4, 2, 8, 64, 64)) if name == "conv_gru" else (128, (2, 128) if name == "decoder" else (4, 2, 128))
    )
    source = (EXAMPLES.parent / "benchmarks" / "cells" / f"{name}.cgraph").read_text().replace("WIDTH", str(width))
    dynamic = [{0: Dim("N")}] if name == "decoder" else DYNAMIC
    model = imported(TWINS[name](width), shape, dynamic, precision="f16")
    assert launches(model) == launches(cgraph.compile_source(source, device="cpu", precision="f16"))
    assert model.weights.keys() == TWINS[name](width).state_dict().keys()


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 5)

    def forward(self, x):
        state = torch.jit.annotate(tuple[torch.Tensor, torch.Tensor] | None, None)
        outputs, filled = [], torch.zeros(x.size(0), x.size(1), 5)
        for t, frame in enumerate(x.unbind(0)):
            state = self.cell(frame * t, state)
            outputs += [state[0]]
        for t in range(x.size(0) - 1, -1, -1):
            state = self.cell(x[t], state)
            filled[t] = state[0]
        for frame in x:
            state = self.cell(frame, state)
            outputs.append(state[1])
        return torch.stack(outputs[::-1]), filled


def test_loops_in_torchscript():
    model = imported(torch.jit.script(module := lively(Scripted())))
    assert calls_of_cells(model) == 3
    assert_agrees(model, module, (1, 1, 4), (9, 3, 4))


def test_an_imported_loop_streams_and_takes_lengths():
    module, x = lively(Parts(ALIKE["lstm_cell_from_none"][0])), randn(9, 2, 4)
    model = imported(module, (1, 1, 4))
    stream, expected = model.stream("T"), module(x).detach()
    assert_close(torch.cat([*map(stream.push, x.split(3)), stream.flush()]), expected, 1e-5)
    assert_close(model.with_lengths("T")(x, [9, 4])[0][:4, 1], expected[:4, 1], 1e-5)


def test_a_filter_stays_unrolled_and_streams():
    def taps(m, x):
        y, padded = 0, nn.functional.pad(x, (0, 0, 0, 0, 4, 0))
        for k in range(5):
            y = y + m.h0[k] * padded[k : k + len(x)]
        return y

    model = imported(module := lively(Parts(taps)))
    assert not calls_of_cells(model)
    assert_close(model.stream("T").push(randn(7, 2, 4)), module(randn(7, 2, 4)).detach(), 1e-5)


def test_a_last_window_that_is_cut_short_is_never_taken_for_a_whole_one():
    def windows(m, x):
        h = x.new_zeros(x.size(1), 5)
        for start in range(0, len(x), 3):
            h = m.step(x[start : start + 3].mean(0), h)
        return h

    model = imported(module := lively(Parts(windows)), (6, 2, 4))
    assert_agrees(model, module, (3, 1, 4), (15, 2, 4))
    with pytest.raises(cgraph.InputError):
        model(randn(7, 2, 4))
    assert_agrees(imported(module, (14, 2, 4), None), module, (14, 2, 4))
    with pytest.raises(cgraph.CompileError, match="not every step can meet"):
        imported(module, (7, 2, 4))


def test_a_loop_and_a_branch_on_a_size_make_one_program():
    def padded(m, x):
        return ALIKE["both_ways"][0](m, nn.functional.pad(x, (0, 0, 0, 0, 0, 1)) if len(x) % 2 else x)

    model = imported(module := lively(Parts(padded)))
    assert calls_of_cells(model) == 2
    assert_agrees(model, module, (1, 1, 4), (4, 2, 4), (7, 2, 4))


def test_a_fixed_sequence_that_has_no_stand_in_does_not_spoil_a_dynamic_loop():
    module = lively(Parts(lambda m, x: ALIKE["only_the_last_state"][0](m, x) * range(5).stop))
    assert_agrees(imported(module), module, (9, 3, 4))

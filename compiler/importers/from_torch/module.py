"""Imports a module from start to finish."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cgraph.compiler.importers.from_torch.agreement import expect_agreement
from cgraph.compiler.importers.from_torch.eager import Eager, borrowed
from cgraph.compiler.importers.from_torch.merging import Path
from cgraph.compiler.importers.from_torch.paths import LENGTH_HELP, all_paths, at_any_lengths
from cgraph.compiler.importers.from_torch.plans import Doubt, Length, Plans
from cgraph.compiler.importers.from_torch.state import expect_stateless
from cgraph.compiler.importers.from_torch.torchscript.twins import with_twins
from cgraph.compiler.importers.from_torch.tracing.exporting import Trace, traced
from cgraph.compiler.importers.from_torch.training import Training, set_aside, watched
from cgraph.compiler.importers.from_torch.walking import Walker
from cgraph.compiler.importers.from_torch.wrappers import Root
from cgraph.compiler.importers.refusals import MALFORMED, expect, failure
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import CompileError, Mistake

_MOST_WAYS = 8


def translate(module: Any, example_inputs: Any, dynamic_shapes: Any) -> tuple[str, dict[str, Array]]:
    """The text and the weights of the program that computes what the module does in evaluation mode."""
    if not isinstance(module, torch.nn.Module):
        raise failure(f"`from_torch` takes an `nn.Module`, found {type(module).__name__}")
    with with_twins(module) as plain:
        root = Root(plain)
        resting = set_aside(root)
        try:
            with borrowed(root, example_inputs) as eager:
                return _translate(eager, dynamic_shapes, resting)
        except Mistake as mistake:
            raise failure(f"cannot import `{root.title}`: {mistake.message}", mistake.help) from None


def _translate(eager: Eager, dynamic_shapes: Any, resting: Sequence[Any]) -> tuple[str, dict[str, Array]]:
    """Imports the module with what training needs. If its dropouts stand in the way, it is for inference only."""
    expect_stateless(eager)
    training = watched(eager, resting)
    if training.drops:
        with contextlib.suppress(CompileError, Mistake, *MALFORMED):
            eager.keeps_dropout = True
            return _with_loops(eager, dynamic_shapes, training)
        eager.keeps_dropout = False
        training.refuse("a write in place passes through one of its dropouts, or they cannot be imported")
    return _with_loops(eager, dynamic_shapes, training)


def _with_loops(eager: Eager, dynamic_shapes: Any, training: Training) -> tuple[str, dict[str, Array]]:
    """Imports the module with its loops as cells. If that fails, the fixed ones are unrolled, and then all."""
    plans = Plans(Length.FIXED | Length.DYNAMIC)
    while True:
        try:
            return _attempt(eager, dynamic_shapes, plans, training)
        except (CompileError, Mistake, *MALFORMED) as error:
            if Length.DYNAMIC in plans.rolled:  # or it may only say that a length cannot be dynamic
                reported = plans.explained(error, eager.root.title) if isinstance(error, CompileError) else error
            if not plans.used:
                raise reported from reported.__cause__
        plans = Plans(Length.DYNAMIC if Length.FIXED in plans.used else Length(0))


def _attempt(eager: Eager, dynamic_shapes: Any, plans: Plans, training: Training) -> tuple[str, dict[str, Array]]:
    follow = functools.partial(_followed, eager, dynamic_shapes, plans)
    first, asked = follow(eager.examples)
    program, others = all_paths(eager, first, asked, lambda inputs: follow(inputs, first)[0])
    text, weights = written(program.builder, eager.root.title, training.applied(program), "PyTorch", training.frozen)
    expect_agreement(eager, text, weights, program.places, others)
    return text, weights


def _followed(
    eager: Eager, dynamic_shapes: Any, plans: Plans, inputs: Sequence[Any], first: Path | None = None
) -> tuple[Path, dict[str, list[Any]]]:
    """The path that inputs of these shapes take, whatever lengths they hold, and the `Dim`s of its dimensions."""
    ways: list[Path] = []
    waiting: list[Sequence[bool]] = [()]
    for choices in waiting:  # which grow meanwhile
        tracing = functools.partial(traced, eager, inputs, dynamic_shapes, choices, plans)
        trace, path, asked = _walked(eager, tracing, plans, first)
        ways.append(path)
        first = first or ways[0]
        waiting += ((*trace.choices[:k], False) for k in range(len(choices), len(trace.choices)))
        expect(len(waiting) <= _MOST_WAYS, "it tests the lengths of unpacked batches too often", LENGTH_HELP)
    return at_any_lengths(eager, ways), asked


def _walked(
    eager: Eager, tracing: Callable[[], Trace], plans: Plans, first: Path | None
) -> tuple[Trace, Path, dict[str, list[Any]]]:
    """A trace of whose loops there is no doubt, its path, and the `Dim`s of that."""
    while True:
        try:
            trace = tracing()
            # With no seed, any draw is as right as another, as in teacher forcing.
            for plan in (each for each in trace.plans if each.draws and not each.doubt and eager.seeds_itself()):
                raise Doubt(plan, "its steps draw random numbers from a seed")
            walker = Walker(trace, eager.root)
            return trace, walker.run(first), walker.asked
        except Doubt as doubt:
            plans.learn(doubt)

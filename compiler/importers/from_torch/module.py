"""Imports a module from start to finish."""

from collections.abc import Sequence
from typing import Any

import torch

from cgraph.compiler.importers.from_torch.agreement import expect_agreement
from cgraph.compiler.importers.from_torch.eager import Eager, borrowed
from cgraph.compiler.importers.from_torch.merging import Path
from cgraph.compiler.importers.from_torch.paths import all_paths
from cgraph.compiler.importers.from_torch.state import expect_stateless
from cgraph.compiler.importers.from_torch.torchscript import with_twins
from cgraph.compiler.importers.from_torch.tracing import traced
from cgraph.compiler.importers.from_torch.walking import Walker
from cgraph.compiler.importers.from_torch.wrappers import Root
from cgraph.compiler.importers.refusals import failure
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.types import Array
from cgraph.grammar.diagnostics import Mistake


def translate(module: Any, example_inputs: Any, dynamic_shapes: Any) -> tuple[str, dict[str, Array]]:
    """The text and the weights of the program that computes what the module does in evaluation mode."""
    if not isinstance(module, torch.nn.Module):
        raise failure(f"`from_torch` takes an `nn.Module`, found {type(module).__name__}")
    with with_twins(module) as plain:
        root = Root(plain)
        try:
            with borrowed(root, example_inputs) as eager:
                return _translate(eager, dynamic_shapes)
        except Mistake as mistake:
            raise failure(f"cannot import `{root.title}`: {mistake.message}", mistake.help) from None


def _translate(eager: Eager, dynamic_shapes: Any) -> tuple[str, dict[str, Array]]:
    expect_stateless(eager)
    walker = Walker(traced(eager, eager.examples, dynamic_shapes), eager.root)
    first = walker.run()

    def follow(inputs: Sequence[Any]) -> Path:
        return Walker(traced(eager, inputs, dynamic_shapes), eager.root).run(first)

    program, others = all_paths(eager, first, walker.asked, follow)
    text, weights = written(program.builder, eager.root.title, program.outputs, "PyTorch")
    expect_agreement(eager, text, weights, program.places, others)
    return text, weights

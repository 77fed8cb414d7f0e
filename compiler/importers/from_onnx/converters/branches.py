"""ONNX's `If`."""

import functools
from collections.abc import Sequence
from typing import Any

from cgraph.compiler.importers.branches import choose
from cgraph.compiler.importers.builder import Tensor
from cgraph.compiler.importers.from_onnx.node import OnnxNode, Unconverted, converts
from cgraph.compiler.importers.refusals import expect


@converts("If")
def branch(node: OnnxNode, condition: Tensor, then_branch: Any, else_branch: Any) -> list[Any]:
    """A choice. If the condition is a constant, only its branch is converted, and that may give sequences."""
    # PyTorch writes `squeeze(dim)` of a dynamic axis as a choice. The program then demands the size 1.
    squeezes = {each.op_type for each in then_branch.node} - {"Constant"} == {"Squeeze"}
    keeps = {each.op_type for each in else_branch.node} == {"Identity"}
    if squeezes and keeps and (tested := _tested_for_one(condition)):
        node.builder.require(tested, 1, 1)
        return node.walker.subgraph(then_branch)
    if condition.numbers is not None:
        return node.walker.subgraph(then_branch if condition.numbers.item() else else_branch)
    failures: list[Unconverted] = []

    def results(graph: Any) -> Sequence[Tensor] | None:
        try:
            given = node.walker.subgraph(graph)
        except Unconverted as failure:
            failures.append(failure)
            if failure.is_about_shapes and len(failures) == 1:
                return None
            if graph is then_branch:
                node.walker.survey(else_branch)
            raise Unconverted([each for failure in failures for each in failure.refused]) from None
        reason = "it chooses between sequences, as the call decides"
        expect(all(isinstance(each, Tensor) for each in given), reason, "stack each sequence within its branch")
        return given

    return choose(condition, functools.partial(results, then_branch), functools.partial(results, else_branch))


def _tested_for_one(condition: Tensor) -> Any:
    """The symbolic size that a condition compares with 1, if it is such a test."""
    if not condition.statement or condition.statement.operation != "eq":
        return None
    size, other = (each.fill if isinstance(each, Tensor) else each for each in condition.statement.arguments)
    return size if other == 1 else None

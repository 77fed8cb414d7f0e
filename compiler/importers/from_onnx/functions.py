"""Inlines a model's local functions, once it is known that they do not multiply without bound."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import onnx.inliner

from cgraph.compiler.importers.budget import ImportBudget
from cgraph.compiler.importers.from_onnx.graphs import all_nodes, inner_graphs
from cgraph.compiler.importers.refusals import expect

_MAX_DEPTH = 100

Key = tuple[str, str, str]
"""A function's domain, name and overload."""


def inlined(model: Any, budget: ImportBudget) -> Any:
    """The model with its functions inlined. The budget is charged first, for the most that it can grow to."""
    functions = {_key(each.domain, each.name, each.overload): each for each in model.functions}
    expect(len(functions) == len(model.functions), "it defines a function twice")
    nodes = [node for body in (model.graph, *model.functions) for node in all_nodes(body.node)]
    longest = max((len(name) for node in nodes for name in (*node.input, *node.output)), default=0)

    def bytes_of(node: Any) -> int:
        """The most bytes that a node can take once its names have given way to the caller's."""
        return int(node.ByteSize()) + longest * (len(node.input) + len(node.output))

    for node in nodes:
        _give_defaults(node, functions, budget)
    budget.spend(_grown(model.graph, functions, lambda node: 1), _grown(model.graph, functions, bytes_of))
    _check_defaults(model.graph, set(), functions)
    return onnx.inliner.inline_local_functions(model)


def _grown(graph: Any, functions: dict[Key, Any], weigh: Callable[[Any], int]) -> int:
    """An upper bound on the weight of all the nodes after inlining."""

    @functools.cache
    def called(key: Key, depth: int) -> tuple[int, int]:
        expect(depth < _MAX_DEPTH, f"its function `{key[1]}` calls itself, or lies over {_MAX_DEPTH} calls deep")
        return measure(functions[key].node, depth + 1)

    def measure(nodes: Iterable[Any], depth: int) -> tuple[int, int]:
        """The nodes' weight after inlining, and how many copies they hold of the attributes of their function."""
        weight = copies = 0
        for node in nodes:
            own, references = measure((each for graph in inner_graphs(node) for each in graph.node), depth + 1)
            own += weigh(node)
            references += sum(bool(each.ref_attr_name) for each in node.attribute)
            body, uses = called(key, depth) if (key := _callee(node)) in functions else (0, 1)
            weight += body + own * max(uses, 1)
            copies += references * uses
        return weight, copies

    return measure(graph.node, 0)[0]


def _give_defaults(node: Any, functions: dict[Key, Any], budget: ImportBudget) -> None:
    """Adds to a call of a function the default of each attribute that it leaves out.

    The library's inliner drops a function's defaults, and so would leave each operator with its own.
    """
    if function := functions.get(_callee(node)):
        given = {each.name for each in node.attribute}
        defaults = [each for each in function.attribute_proto if each.name not in given]
        budget.spend(len(defaults), sum(each.ByteSize() for each in defaults))
        node.attribute.extend(defaults)


def _check_defaults(body: Any, given: set[str], functions: dict[Key, Any]) -> None:
    """Refuses a call that passes on an attribute which its own function was not `given`, if the callee has a default.

    That default should then apply, but it cannot be put there.
    """
    for node in all_nodes(body.node):
        if function := functions.get(_callee(node)):
            passed = {each.name for each in node.attribute if not each.ref_attr_name or each.ref_attr_name in given}
            for name in (each.name for each in function.attribute_proto):
                expect(name in passed, f"its function `{function.name}` is passed a missing attribute as `{name}`")
            _check_defaults(function, passed, functions)


def _callee(node: Any) -> Key:
    return _key(node.domain, node.op_type, node.overload)


def _key(domain: str, name: str, overload: str) -> Key:
    return "" if domain == "ai.onnx" else domain, name, overload

"""Tidies the loops of an exported graph: drops what nothing needs of them, and takes their first step back in.

A loop's first step is traced as it is, since it may be special. Most often it is just the step that stands for the
rest, on other tensors. Matching the two node for node proves that, and finds the tensors that the loop starts from.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.node import READS, name_of
from cgraph.compiler.importers.from_torch.tracing.products import take_in_product

_COPIES = ("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "expand", "view", "reshape")
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def tidy_loops(program: Any) -> None:
    loops = [node for node in program.graph.nodes if name_of(node.target) == "loop"]
    if not loops:
        return
    for node in (node for node in program.graph.nodes if name_of(node.target) == "copy"):
        node.replace_all_uses_with(_original(node))  # or what it overwrites would seem to be read
    for loop in loops:
        _skip_unchanged(loop)
    _prune(program.graph)
    constants = {spec.arg.name: program.constants.get(spec.target) for spec in program.graph_signature.input_specs}
    for loop in loops:  # an inner one comes first
        _take_back(loop, constants)
    needed = _prune(program.graph)
    for node in [node for node in program.graph.nodes if node in needed and name_of(node.target) == "select"]:
        take_in_product(node, needed)


def _skip_unchanged(loop: Any) -> None:
    """Reads directly each tensor that a step only hands on, such as a constant that the first step has cached."""
    for before, after in zip(*loop.args[1:3]):
        if _original(after) is before:
            before.replace_all_uses_with(before.args[0], lambda user: user is not loop)


def _prune(graph: Any) -> set[Any]:
    """Gives the nodes that the graph's results depend on, and puts `None` for any other tensor of a loop."""
    needed, waiting = set(), [graph.output_node()]
    kept: dict[Any, set[int]] = {node: set() for node in graph.nodes if name_of(node.target) == "loop"}
    places = {before: (loop, k) for loop in kept for k, before in enumerate(loop.args[1])}
    while waiting:
        if (node := waiting.pop()) in needed or node is None:
            continue
        needed.add(node)
        if node.args and isinstance(node.args[0], torch.fx.Node) and node.args[0] in kept:
            places[node] = node.args
        if node in places:
            loop, k = places[node]
            kept[loop].add(k)
            _, befores, afters, firsts, outputs, _ = loop.args
            waiting += [*zip(befores, afters), *zip(firsts, outputs)][k]
        waiting += [node.args[0]] if node in kept else node.all_input_nodes
    for loop, own in kept.items():
        for position, offset in ((1, 0), (2, 0), (3, len(loop.args[1])), (4, len(loop.args[1]))):
            given = enumerate(loop.args[position], offset)
            loop.update_arg(position, [each if k in own else None for k, each in given])
    return needed


def _take_back(loop: Any, constants: Mapping[str, Any]) -> None:
    """Has a loop begin one step sooner, if the step before it is like its own."""
    step, befores, afters, firsts, outputs, _ = loop.args
    number = step.args[2] - 1
    pairs = [*((after, before.args[0]) for before, after in zip(befores, afters) if before), *zip(outputs, firsts)]
    matcher = _Matcher(step, [*filter(None, befores)], number, constants)
    if matcher.matches(pairs):
        step.update_arg(2, number)
        loop.update_arg(3, [None] * len(firsts))
        for before in filter(None, befores):
            before.update_arg(0, matcher.found.get(before))


class _Matcher:
    """Matches the nodes of a `step` with earlier ones, if it had this `number`. Its `befores` may stand for any.

    found: the node that each of those stands for, and each of an inner loop's.
    """

    def __init__(self, step: Any, befores: Sequence[Any], number: int, constants: Mapping[str, Any]) -> None:
        self._step, self._befores, self._constants = step, befores, constants
        self._numbers = dict.fromkeys(_symbols(step), sympy.Integer(number))
        self.found: dict[Any, Any] = {}

    def matches(self, pairs: Sequence[tuple[Any, Any]]) -> bool:
        waiting, seen, numbers = [*pairs], set(), []
        while waiting:
            own, other = waiting.pop()
            if not (_is_tensors(own) and _is_tensors(other)):
                numbers.append((own, other))
            elif (pair := (_original(own), _original(other))) not in seen and pair[0] is not pair[1]:
                seen.add(pair)
                if (operands := self._operands(*pair)) is None:
                    return False
                waiting += operands
        return all(self._is_equal(*pair) for pair in numbers)  # last, once those of inner loops are paired

    def _operands(self, own: Any, other: Any) -> list[tuple[Any, Any]] | None:
        """What else has to match for two nodes to do so, or `None` if they cannot."""
        if own in self._befores:
            is_free = self.found.setdefault(own, other) is other
            return [] if is_free and _type(own) == _type(other) else None
        if own.op == other.op == "placeholder":
            a, b = self._constants[own.name], self._constants[other.name]
            return (
                [] if torch.is_tensor(a) and torch.is_tensor(b) and _type(own) == _type(other) and a.equal(b) else None
            )
        is_variable = name_of(own.target) in ("step_number", "carried")
        if is_variable and (own < self._step or self.found.setdefault(own, other) is not other):
            return None
        if name_of(own.target) == name_of(other.target) == "step_number":
            self._numbers |= zip(_symbols(own), _symbols(other))
        (mine, form), (theirs, other_form) = (pytree.tree_flatten(_arguments(each)) for each in (own, other))
        is_alike = (own.target, form, _type(own)) == (other.target, other_form, _type(other))
        return [*zip(mine, theirs)] if is_alike else None

    def _is_equal(self, own: Any, other: Any) -> bool:
        """Whether two arguments that are not both tensors are the same."""
        own, other = (each.meta["val"] if isinstance(each, torch.fx.Node) else each for each in (own, other))
        if not isinstance(own, _SYMBOLIC) or not isinstance(other, (*_SYMBOLIC, int, float)):
            return not torch.is_tensor(own) and type(own) is type(other) and repr(own) == repr(other)
        value = own.node.expr.subs(self._numbers)
        if isinstance(other, _SYMBOLIC):
            return bool(sympy.expand(value) == sympy.expand(other.node.expr))
        later = own.node.expr.subs({symbol: self._numbers[symbol] + 1 for symbol in _symbols(self._step)})
        if type(other) is int and (later < 0) == sympy.sympify(other >= 0):
            return False  # as an index, it would count from one end at this step, and from the other at the next
        return own.node.pytype is type(other) and not value.free_symbols and bool(own.node.pytype(value) == other)


def _arguments(node: Any) -> list[Any]:
    """A node's arguments, with the defaults of those that it leaves out. The two steps may not spell them alike."""
    parameters = node.target._schema.arguments[len(node.args) :] if hasattr(node.target, "_schema") else ()
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in parameters)]


def _original(node: Any) -> Any:
    """The node that another only copies."""
    while node.op == "call_function":
        kind = name_of(node.target)
        place = 1 if kind in ("copy", "slice_scatter") else 0 if kind in (*_COPIES, "slice") else None
        if place is None or _type(node.args[place]) != _type(node):
            break
        node = node.args[place]
    return node


def _is_tensors(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and bool(_type(argument))


def _type(node: Any) -> list[Any]:
    """The element type and the shape of each tensor that a node gives."""
    tensors = filter(torch.is_tensor, pytree.tree_leaves(node.meta.get("val")))
    return [(each.dtype, [getattr(getattr(size, "node", 0), "expr", size) for size in each.shape]) for each in tensors]


def _symbols(step: Any) -> list[Any]:
    """PyTorch's symbol for the number of a step, unless nothing uses it."""
    return [user.meta["val"].node.expr for user in step.users if name_of(user.target) in READS]

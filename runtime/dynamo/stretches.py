"""Stretches of a graph that Dynamo has captured, as modules that can be imported."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.flags import training_flag
from cgraph.compiler.importers.names import Names
from cgraph.runtime.weights.loading import COUNTER

_PATHS = re.compile(r"^l_self_|(modules|parameters|buffers)_")  # in the names that Dynamo gives to a module's tensors
_SWITCHES = re.compile(r"_set_grad_enabled|_(enter|exit)_(autocast|inference_mode)|_assert.*")
_PRODUCTS = re.compile(r"conv.*|linear|matmul|b?mm|[ab]*ddb?mm|einsum|prelu|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?")


class Stretch:
    """Neighbouring nodes of a graph.

    inputs: the earlier nodes that they read. A size is not among them if it can be read off one that is a tensor.
    outputs: those of them that later nodes read.
    """

    def __init__(self, root: Any, nodes: Sequence[Any]) -> None:
        self._root, self.nodes, inside = root, nodes, set(nodes)
        read = [*dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)]
        axes = {
            str(size): (node, axis)
            for node in filter(_is_tensor, read)
            for axis, size in enumerate(_example(node).shape)
            if isinstance(size, torch.SymInt)
        }
        self._sizes = {
            node: axes[str(_example(node))] for node in read if _is_size(node) and str(_example(node)) in axes
        }
        self.inputs = [node for node in read if node not in self._sizes]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]

    def run(self, *values: Any) -> Sequence[Any]:
        """Gives the outputs, by PyTorch."""
        results: Sequence[Any] = self._as_it_is.forward(*values)
        return results

    @functools.cached_property
    def _as_it_is(self) -> Any:
        return self.module().train()

    def module(self, spells_casts: bool = False) -> Any:
        """A module from the inputs to the outputs. The dropouts and norms that are on follow its mode.

        If it `spells_casts`, it does without autocast what the nodes did with it.
        """
        graph = torch.fx.Graph()
        copies = {node: graph.placeholder(f"input_{k}") for k, node in enumerate(self.inputs)}
        copies |= {node: graph.call_method("size", (copies[of], axis)) for node, (of, axis) in self._sizes.items()}

        def operand(user: Any, node: Any) -> Any:
            dtype = _autocast_type(user, node) if spells_casts else None
            return graph.call_method("to", (copies[node], dtype)) if dtype else copies[node]

        for node in self.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), functools.partial(operand, node))
            args, kwargs = [*args], dict(kwargs)
            if (flag := training_flag(name_of(node), args, kwargs)) and flag.value is True:
                flag.value = graph.get_attr("training")
            elif flag and flag.value is False and flag.share:  # the importer would take it for a module's mistake
                flag.drop_nothing()
            copies[node] = graph.create_node(node.op, node.target, (*args,), kwargs, node.name)
        graph.output(tuple(map(copies.__getitem__, self.outputs)))
        return torch.fx.GraphModule(self._root, graph)

    def statistics(self) -> set[Any]:
        """The nodes that are the running means and variances of its norms."""
        flags = (training_flag(name_of(node), [*node.args], dict(node.kwargs)) for node in self.nodes)
        return {each for flag in flags if flag for each in flag.statistics}


class Importable(torch.nn.Module):  # type: ignore[misc]
    """A stretch as a module, which has copies of those of its inputs that are weights, and takes a list of the others.

    names: the name of each weight, by its place among the stretch's inputs.
    """

    def __init__(self, stretch: Stretch, values: Sequence[Any], spells_casts: bool) -> None:
        super().__init__()
        self.graph, self.names, self._count = stretch.module(spells_casts), dict[int, str](), len(values)
        statistics, names = stretch.statistics(), Names()
        for place, (node, value) in enumerate(zip(stretch.inputs, values)):
            if (is_parameter := isinstance(value, torch.nn.Parameter)) or node in statistics:
                name = self.names[place] = names.fresh(f"{_PATHS.sub('', node.name).strip('_')}_")
                if is_parameter:
                    self.register_parameter(name, torch.nn.Parameter(value.detach().clone(), value.requires_grad))
                else:
                    self.register_buffer(name, value.detach().clone())
        self.free = [place for place in range(len(values)) if place not in self.names]
        self.dynamic_shapes = [[_dynamic_axes(stretch.inputs[place]) for place in self.free]]

    def forward(self, inputs: Sequence[Any]) -> Any:
        values = dict(zip(self.free, inputs)) | {place: getattr(self, name) for place, name in self.names.items()}
        return self.graph.forward(*map(values.__getitem__, range(self._count)))  # a call would print any error


def in_running_order(root: Any) -> list[Any]:
    """A graph's work, without sizes that nothing reads, and with the counting of a norm's batches out of its way."""
    for node in reversed(root.graph.nodes):
        if node.op == "call_function" and not node.users and isinstance(_example(node), torch.SymInt | torch.SymBool):
            root.graph.erase_node(node)

    nodes = [node for node in root.graph.nodes if node.op not in ("placeholder", "output")]
    return sorted(nodes, key=lambda node: not _only_counts(node))


def possible_ends(nodes: Sequence[Any]) -> list[int]:
    """How many of the first nodes a stretch may have: it holds no barrier, and only tensors leave it."""
    ends, waiting = [], set[Any]()
    for count, node in enumerate(itertools.takewhile(lambda node: not _is_barrier(node), nodes), 1):
        waiting.discard(node)
        waiting.update(() if _is_tensor(node) else node.users)
        if not waiting:
            ends.append(count)
    return ends


def does_work(node: Any) -> bool:
    """Whether a node computes tensors, and does not only pick one from a tuple or work out a size."""
    picks = name_of(node) == "getitem" and not _is_tensor(node.args[0])
    return not (picks or isinstance(_example(node), torch.SymInt | torch.Size))


def _is_barrier(node: Any) -> bool:
    """Whether a node can only be PyTorch's: it switches a mode, asserts, counts, or is no plain operation."""
    is_call = node.op.startswith("call_") and not isinstance(node.target, torch._ops.HigherOrderOperator)
    return not is_call or node.op == "call_module" or bool(_SWITCHES.fullmatch(name_of(node))) or _only_counts(node)


def _only_counts(node: Any) -> bool:
    """Whether a node adds to a norm's count of batches, which nothing else in the graph reads."""
    counters = [each for each in node.all_input_nodes if COUNTER in each.name and len(each.users) == 1]
    return name_of(node) == "add_" and not node.users and counters == node.all_input_nodes


def name_of(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target))


def place_of(node: Any) -> str:
    """The file and the line that a node came from, if they are known."""
    places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [each for each in places if not each[0].startswith(torch.__path__[0])] or places
    return ":".join(own[-1]) if own else node.name


def _autocast_type(user: Any, operand: Any) -> Any:
    """The type that autocast gave an operand, if another: a product's own, or f32 where the result has that."""
    result: Any = next(iter(pytree.tree_leaves(_example(user))), None)
    given = _example(operand)
    if not all(isinstance(each, torch.Tensor) and each.is_floating_point() for each in (result, given)):
        return None
    is_cast = _PRODUCTS.fullmatch(name_of(user)) or (result.dtype == torch.float32 and given.itemsize < 4)
    return result.dtype if is_cast and given.dtype != result.dtype else None


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _is_tensor(node: Any) -> bool:
    return isinstance(_example(node), torch.Tensor)


def _is_size(node: Any) -> bool:
    return isinstance(_example(node), torch.SymInt)


def _dynamic_axes(node: Any) -> Mapping[int, Any]:
    sizes = enumerate(_example(node).shape)
    return {axis: torch.export.Dim.AUTO for axis, size in sizes if isinstance(size, torch.SymInt)}

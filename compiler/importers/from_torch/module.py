"""Imports a module from start to finish, and walks its exported graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import load_families
from cgraph.compiler.importers.from_torch import converters
from cgraph.compiler.importers.from_torch.agreement import expect_agreement
from cgraph.compiler.importers.from_torch.complexes import converter_for
from cgraph.compiler.importers.from_torch.eager import borrowed
from cgraph.compiler.importers.from_torch.node import CONVERTERS, IGNORED, AtenNode, dtype_of, name_of, real_shape
from cgraph.compiler.importers.from_torch.sizes import Sizes
from cgraph.compiler.importers.from_torch.state import expect_stateless, state_error
from cgraph.compiler.importers.from_torch.torchscript import unscripted
from cgraph.compiler.importers.from_torch.tracing import Example, path_name, tensor_inputs, traced
from cgraph.compiler.importers.from_torch.wrappers import Root
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.names import identifier, is_identifier
from cgraph.compiler.importers.refusals import MALFORMED, Refusals, expect, failure
from cgraph.compiler.importers.squeezes import Squeezes
from cgraph.compiler.importers.writing import written
from cgraph.compiler.ir.sizes import Size, symbol
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.grammar.diagnostics import POISON, Mistake

load_families(converters)

_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")  # keywords that change no value
_BY_LAST_AXIS = ("linear", "dropout", "to", "_to_copy", "contiguous")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def translate(module: Any, example_inputs: Any, dynamic_shapes: Any) -> tuple[str, dict[str, Array]]:
    """The text and the weights of the program that computes what the module does in evaluation mode."""
    if not isinstance(module, torch.nn.Module):
        raise failure(f"`from_torch` takes an `nn.Module`, found {type(module).__name__}")
    root = Root(unscripted(module))
    try:
        with borrowed(root, example_inputs) as eager:
            expect_stateless(eager)
            trace = traced(eager, dynamic_shapes)
            walker = _Walker(trace.program, root)
            outputs = walker.run(trace.examples, trace.assumed)
            text, weights = written(walker.builder, root.title, outputs, "PyTorch")
            expect_agreement(eager, text, weights, walker.places)
    except Mistake as mistake:
        raise failure(f"cannot import `{root.title}`: {mistake.message}", mistake.help) from None
    return text, weights


class _Walker:
    """Converts an exported program's nodes in order, and checks each result's type against PyTorch's.

    It goes on past a node that is refused, so that one error can name them all.

    places: which leaves of the module's result are the program's outputs.
    """

    def __init__(self, program: Any, root: Root) -> None:
        self._program, self._root = program, root
        self.builder = ProgramBuilder()
        self._refusals = Refusals()
        self._sizes = Sizes(self.builder)
        self._squeezes = Squeezes(self.builder)
        self._values: dict[Any, Any] = {}
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self.places: list[int] = []

    def run(self, examples: Sequence[Example], assumed: Sequence[Any]) -> dict[str, Tensor]:
        """Converts the nodes that the outputs depend on, and gives the outputs by name.

        The program is made to check the conditions on sizes that the trace `assumed`.
        """
        *nodes, end = self._program.graph.nodes
        inputs = tensor_inputs(self._program)
        self._declare(inputs, examples)
        results = self._results(end)
        needed = set(results.values())
        for node in reversed(nodes):
            # A size's expression says all that the nodes before it do, unless one of them made up a symbol.
            if node in needed and (not _is_size(node) or free_unbacked_symbols(node.meta["val"])):
                needed.update(node.all_input_nodes)
        read = {self._specs[node.name].target for node in needed if node.op == "placeholder"}
        changed = (spec.target for spec in self._program.graph_signature.output_specs if spec.target)
        if state := [target for target in changed if target in read]:
            raise state_error(self._root, state)
        for node in (node for node in nodes if node in needed and node not in inputs and not _is_size(node)):
            self._visit(node)
        self._refusals.check(f"`{self._root.title}`")
        for test in assumed:
            self._sizes.require(inputs[0].meta["val"].fake_mode.shape_env.replace(test))
        values = {name: self._argument(node) for name, node in results.items()}
        return {name: each if isinstance(each, Tensor) else self.builder.sizes(each) for name, each in values.items()}

    def _declare(self, inputs: Sequence[Any], examples: Sequence[Example]) -> None:
        """Adds the program's inputs, with a symbol for each dynamic size, named as the user named its `Dim`."""
        names = [self.builder.names.fresh(identifier(example.name)) for example in examples]
        dims: dict[str, Size] = {}
        for node, example, input in zip(inputs, examples, names, strict=True):
            for axis, size in enumerate(node.meta["val"].shape):
                if not isinstance(size, int) and size.node.expr.is_Symbol and size.node.expr not in self._sizes.symbols:
                    given = example.dims.get(axis, "")
                    name = given if is_identifier(given) else f"{input}_{axis}"
                    if name not in dims:
                        dims[name] = symbol(self.builder.names.fresh(name))
                    self._sizes.symbols[size.node.expr] = dims[name]
        for node, input in zip(inputs, names):
            self._values[node] = self.builder.input(input, self._type(node.meta["val"]))

    def _results(self, end: Any) -> dict[str, Any]:
        """The nodes of the module's results, by name. Any other result, such as `None`, is left out."""
        specs = self._program.graph_signature.output_specs
        nodes = [node for spec, node in zip(specs, end.args[0], strict=True) if spec.kind == OutputKind.USER_OUTPUT]
        self.places = [place for place, node in enumerate(nodes) if isinstance(node, torch.fx.Node)]
        places = pytree.tree_leaves_with_path(pytree.tree_unflatten(nodes, self._program.call_spec.out_spec))
        named = ((path_name(path), node) for path, node in places if isinstance(node, torch.fx.Node))
        titled = ((name if name[:1].isalpha() else f"output_{name}".rstrip("_"), node) for name, node in named)
        results = {self.builder.names.fresh(identifier(name)): node for name, node in titled}
        expect(results, "it gives no tensor")
        return results

    def _type(self, fake: Any) -> TensorType:
        return TensorType(dtype_of(fake.dtype), tuple(map(self._sizes.size, real_shape(fake))))

    def _argument(self, node: Any) -> Any:
        """What a converter is given for a node: its converted result, or the size or number that the trace gave it."""
        if not _is_size(node):
            return self._values[node]
        value = node.meta["val"]
        if isinstance(value, torch.SymInt):
            return self._sizes.size(value)
        return self._sizes.tensor(value.node.expr) if isinstance(value, _SYMBOLIC) else value

    def _visit(self, node: Any) -> None:
        """Converts one node. If it is refused, or an operand was, its value is `POISON`."""
        self._values[node] = POISON
        kind = name_of(node.target) or str(node.target)
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        path = self._root.own_name(path)
        place = f"{node.name} in {path}" if path else node.name
        try:
            if node.op == "placeholder":
                self._values[node] = self._stored(self._specs[node.name])
            elif node.op == "get_attr" or kind in IGNORED:
                return
            elif kind not in CONVERTERS and node.target is not operator.getitem:
                self._refusals.add(kind, place)
            elif not any(self._values.get(each) is POISON for each in node.all_input_nodes):
                self._values[node] = self._convert(node, kind, path or kind)
        except Mistake as mistake:
            self._refusals.add(kind, place, mistake.message, mistake.help)
        except MALFORMED as error:
            self._refusals.add(kind, place, f"this form of it is not supported ({error})")

    def _stored(self, spec: Any) -> Tensor:
        """A module's own tensor: as a parameter of that name if it is in the `state_dict`, or else as a constant."""
        saved = spec.target in self._program.state_dict
        tensor = (self._program.state_dict if saved else self._program.constants)[spec.target]
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        dtype = dtype_of(tensor.dtype)
        expect(not tensor.is_meta, "it has no values")
        # A copy, since what `eval` did to the module's tensors is undone after the import.
        array = tensor.detach().to("cpu", getattr(torch, dtype.compute_type.numpy.name), copy=True).numpy()
        label = self._root.own_name(spec.target)
        label = "constant" if label.rpartition(".")[2].startswith("lifted_tensor") else label
        return self.builder.parameter(label, array, dtype) if saved else self.builder.constant(array, dtype, label)

    def _convert(self, node: Any, kind: str, title: str) -> Any:
        """Calls a node's converter, and gives its result or results in the types that PyTorch gave them."""
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._argument)
        if node.target is operator.getitem:
            expect(args[1] < len(args[0]), f"result {args[1] + 1} of `{name_of(node.args[0].target)}` is not supported")
            return args[0][args[1]]
        fakes = node.meta["val"]
        each_fake = fakes if isinstance(fakes, tuple | list) else [fakes]
        if kind not in ("view", "reshape"):
            operands = {each: self._values.get(each) for each in node.all_input_nodes}
            self._squeezes.read(operands, [node], kind in _BY_LAST_AXIS or torch.Tag.pointwise in node.target.tags)
        if kind == "squeeze":
            dims = pytree.tree_leaves(args[1]) if len(args) > 1 else range(args[0].rank)
            self._squeezes.keep(node, [args[0].shape[dim] for dim in dims if args[0].rank])
        aten_node = AtenNode(self.builder, kind, node.target._overloadname, title, each_fake, self._sizes)
        keywords = {key: each for key, each in kwargs.items() if key not in _PLACEMENT}
        results = converter_for(node)(aten_node, *args, **keywords)
        typed = list(map(self._typed, results if isinstance(results, list) else [results], each_fake))
        return typed if isinstance(fakes, tuple | list) else typed[0]

    def _typed(self, tensor: Tensor, fake: Any) -> Tensor:
        """A converter's result, with the shape and the element type of the trace's `fake` tensor."""
        traced = real_shape(fake)
        expect(tensor.rank == len(traced), f"it gives {tensor}, where PyTorch gives the shape {list(traced)}")
        shape = tuple(map(self._sizes.reconciled, tensor.shape, traced))
        return cast(tensor.pipe("reshape", shape), dtype_of(fake.dtype))


def _is_size(node: Any) -> bool:
    """Whether a node gives a Python number, symbolic or not, and not a tensor."""
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))

"""Walks an exported graph, and converts each of its nodes."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.builder import ProgramBuilder, Tensor
from cgraph.compiler.importers.converters import load_families
from cgraph.compiler.importers.from_torch import converters
from cgraph.compiler.importers.from_torch.complexes import converter_for
from cgraph.compiler.importers.from_torch.converters.loops import OpenLoop
from cgraph.compiler.importers.from_torch.merging import Path
from cgraph.compiler.importers.from_torch.narrow import narrowed_operands, narrowed_result
from cgraph.compiler.importers.from_torch.node import (
    CONVERTERS,
    IGNORED,
    PLACEMENT,
    READS,
    AtenNode,
    dtype_of,
    name_of,
    real_shape,
    wraps_around,
)
from cgraph.compiler.importers.from_torch.paths import refuse_fixed
from cgraph.compiler.importers.from_torch.places import call_of, shown
from cgraph.compiler.importers.from_torch.plans import Doubt
from cgraph.compiler.importers.from_torch.sizes import Cause, Sizes
from cgraph.compiler.importers.from_torch.state import state_error
from cgraph.compiler.importers.from_torch.tracing.exporting import Trace, path_name, tensor_inputs
from cgraph.compiler.importers.from_torch.wrappers import Root
from cgraph.compiler.importers.moves import cast
from cgraph.compiler.importers.names import identifier, is_identifier
from cgraph.compiler.importers.refusals import MALFORMED, Refusals, expect, failure
from cgraph.compiler.importers.squeezes import Squeezes
from cgraph.compiler.ir.sizes import Size, symbol, symbols
from cgraph.compiler.ir.trees import with_item
from cgraph.compiler.ir.types import TensorType
from cgraph.grammar.diagnostics import POISON, Mistake

load_families(converters)

_HELP = "write it with other operators, or move it out of the module, to before or after the model's call"
_FIXED_HELP = "leave that axis fixed; or if a branch or a loop is the cause, use tensor operations for it"
_BY_LAST_AXIS = ("linear", "dropout", "dropped", "to", "_to_copy", "contiguous")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Walker:
    """Converts an exported program's nodes in order, and checks each result's type against PyTorch's.

    It goes on past a node that is refused, so that one error can name them all.

    asked: the `Dim`s that the user gave for each of the program's dimensions.
    """

    def __init__(self, trace: Trace, root: Root) -> None:
        self._trace, self._program, self._root = trace, trace.program, root
        self.builder = ProgramBuilder()
        self._refusals = Refusals()
        self._sizes = Sizes(self.builder)
        self._squeezes = Squeezes(self.builder)
        self._loops: list[OpenLoop] = []
        self._example: dict[str, int] = {}  # the dimensions' values
        self._values: dict[Any, Any] = {}
        self._specs = {spec.arg.name: spec for spec in self._program.graph_signature.input_specs}
        self.asked: dict[str, list[Any]] = {}

    def run(self, first: Path | None = None) -> Path:
        """Converts the nodes that the outputs depend on. The inputs are those of the `first` path, if this is another.

        The program is made to check the conditions on sizes that the trace assumed.
        """
        *nodes, end = self._program.graph.nodes
        inputs = tensor_inputs(self._program)
        self.builder.cells = first.builder.cells if first else self.builder.cells
        self._declare(inputs, first)
        places, results = self._results(end)
        needed = set(results.values())
        for node in reversed(nodes):
            # A size's expression says all that the nodes before it do, unless one of them made up a symbol.
            if node in needed and (not _is_size(node) or _is_read(node) or free_unbacked_symbols(node.meta["val"])):
                needed.update(node.all_input_nodes)
        read = {self._specs[node.name].target for node in needed if node.op == "placeholder"}
        changed = (spec.target for spec in self._program.graph_signature.output_specs if spec.target)
        if state := [target for target in changed if target in read]:
            raise state_error(self._root, state)
        for node in nodes:
            if node in needed and node not in inputs and (_is_read(node) or not _is_size(node)):
                self._visit(node)
        self._refusals.check(f"`{self._root.title}`")
        self._require(inputs)
        values = {name: self._argument(node) for name, node in results.items()}
        outputs = {
            name: each if isinstance(each, Tensor) else self.builder.sizes(each) for name, each in values.items()
        }
        tested = {name for each in self._sizes.assumed if each.cause == Cause.CHOICE for name in symbols(each.slack)}
        assumed = [each for each in self._sizes.assumed if symbols(each.slack) <= tested | self.asked.keys()]
        return Path(self.builder, outputs, places, assumed, frozenset(tested - self.asked.keys()))

    def _name_dimensions(self, inputs: Mapping[str, Any]) -> dict[str, TensorType]:
        """Makes a symbol for each dynamic size, named as the user named its `Dim`, and gives the inputs' types.

        Sizes that PyTorch has found equal share one, unless they have two names and the module itself compares them.
        """
        tested = set().union(*(each.test.free_symbols for each in self._trace.assumed))
        dims: dict[str, Size] = {}
        apart: dict[tuple[str, int], Size] = {}
        for (input, fake), example in zip(inputs.items(), self._trace.examples):
            for axis, dim in sorted(example.dims.items()):
                size, given = fake.shape[axis], getattr(dim, "__name__", "")
                name = given if is_identifier(given) else f"{input}_{axis}"
                if isinstance(size, int) or size.node.expr.is_number:
                    if dim != torch.export.Dim.AUTO:
                        cause = f"it works only where that is {size}, as in the example"
                        place = self._trace.pins.get(_own_symbol(size), "")
                        refuse_fixed(self._root.title, [name], cause, _FIXED_HELP, place)
                    continue
                is_apart = name == given and _own_symbol(size) in tested
                if is_apart or (size.node.expr.is_Symbol and size.node.expr not in self._sizes.symbols):
                    if name not in dims:
                        dims[name] = symbol(self.builder.names.fresh(name))
                    self._sizes.symbols[_own_symbol(size) if is_apart else size.node.expr] = dims[name]
                    apart |= {(input, axis): dims[name]} if is_apart else {}
        types = {input: self._type(fake) for input, fake in inputs.items()}
        for (input, axis), size in apart.items():
            types[input] = replace(types[input], shape=with_item(types[input].shape, axis, size))
        return types

    def _declare(self, nodes: Sequence[Any], first: Path | None) -> None:
        """Adds the program's inputs. Those of a later path may be more general than its trace's."""
        examples = self._trace.examples
        names = [self.builder.names.fresh(identifier(example.name)) for example in examples]
        fakes = {name: node.meta["val"] for name, node in zip(names, nodes, strict=True)}
        types = (
            {name: first.builder.inputs[name].value.type for name in names} if first else self._name_dimensions(fakes)
        )
        axes = [
            (types[name].shape[axis], fakes[name].shape[axis], dim)
            for name, example in zip(names, examples)
            for axis, dim in example.dims.items()
        ]
        for declared, traced, _ in axes:
            if (own := _own_symbol(traced)) is not None:
                self._sizes.symbols.setdefault(own, declared)
        for declared, traced, dim in axes:
            size = self._sizes.reconciled(declared, traced)
            if (name := str(declared)).isidentifier():
                self.asked.setdefault(name, []).append(dim)
                self._example[name] = traced if isinstance(traced, int) else traced.node.hint
                self._sizes.fixed |= {name: size} if size != declared else {}
        self._values |= {node: self.builder.input(name, types[name]) for name, node in zip(names, nodes)}

    def _require(self, inputs: Sequence[Any]) -> None:
        """Has the program check what the module assumed, which goes before what its operators did."""
        later, self._sizes.assumed = self._sizes.assumed, []
        for each in self._trace.assumed:
            is_known = each.test.free_symbols <= self._sizes.symbols.keys()
            test = each.test if is_known else inputs[0].meta["val"].fake_mode.shape_env.replace(each.test)
            try:
                self._sizes.require(test, each.place, each.cause)
            except Mistake as mistake:
                message = f"cannot import `{self._root.title}`: {mistake.message}"
                raise failure(message, mistake.help, shown(each.place)) from None
        self._sizes.assumed += later

    def _results(self, end: Any) -> tuple[list[int], dict[str, Any]]:
        """The places of the module's results among its leaves, and their nodes by name. `None` is no result."""
        specs = self._program.graph_signature.output_specs
        nodes = [node for spec, node in zip(specs, end.args[0], strict=True) if spec.kind == OutputKind.USER_OUTPUT]
        positions = [place for place, node in enumerate(nodes) if isinstance(node, torch.fx.Node)]
        places = pytree.tree_leaves_with_path(pytree.tree_unflatten(nodes, self._program.call_spec.out_spec))
        named = ((path_name(path), node) for path, node in places if isinstance(node, torch.fx.Node))
        titled = ((name if name[:1].isalpha() else f"output_{name}".rstrip("_"), node) for name, node in named)
        results = {self.builder.names.fresh(identifier(name)): node for name, node in titled}
        expect(results, "it gives no tensor")
        return positions, results

    def _type(self, fake: Any) -> TensorType:
        return TensorType(dtype_of(fake.dtype), tuple(map(self._sizes.size, real_shape(fake))))

    def _argument(self, node: Any) -> Any:
        """What a converter is given for a node: its converted result, or the size or number that the trace gave it."""
        return self._sizes.number(node.meta["val"]) if _is_size(node) else self._values[node]

    def _visit(self, node: Any) -> None:
        """Converts one node. If it is refused, or an operand was, its value is `POISON`."""
        self._values[node] = POISON
        kind = name_of(node.target) or str(node.target)
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        path = self._root.own_name(path)
        written, self._sizes.place = call_of(node.meta)
        place = " in ".join(filter(None, (self._sizes.place, path))) or node.name
        try:
            if node.op == "placeholder":
                written = self._root.own_name(self._specs[node.name].target)
                self._values[node] = self._stored(self._specs[node.name])
            elif node.op == "get_attr" or kind in IGNORED:
                return
            elif kind not in (*CONVERTERS, *READS) and node.target is not operator.getitem:
                self._refusals.add(written or kind, place, None, _HELP)
            elif any(self._values.get(each) is POISON for each in node.all_input_nodes):
                return
            elif _is_read(node):
                is_scalar = all(torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in _real_users(node))
                self._sizes.read(node.meta["val"], self._values[node.args[0]], not is_scalar)
                del self._values[node]
            else:
                self._values[node] = self._convert(node, kind, path or kind)
                if kind == "loop":  # it demands of all steps what PyTorch does not, such as slices of one size
                    for each in self.builder.conditions.values():
                        expect(not each.fails(self._example), f"not every step can meet this: {each.message}")
                    self._loops.pop()
        except Mistake as mistake:
            for plan in (self._trace.plans[each.plan] for each in self._loops[-1:]):
                if kind == "loop" or not plan.is_dynamic:
                    raise Doubt(plan, mistake.message, "" if kind == "loop" else self._sizes.place) from None
            self._refusals.add(written or kind, place, mistake.message, mistake.help or _HELP)
        except MALFORMED as error:
            self._refusals.add(written or kind, place, f"this form of it is not supported ({error})", _HELP)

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
            expect(args[1] < len(args[0]), f"its result {args[1] + 1} is not supported")
            return args[0][args[1]]
        fakes = node.meta["val"]
        each_fake = fakes if isinstance(fakes, tuple | list) else [fakes]
        if kind not in ("view", "reshape"):
            operands = {each: self._values.get(each) for each in node.all_input_nodes}
            self._squeezes.read(operands, [node], kind in _BY_LAST_AXIS or torch.Tag.pointwise in node.target.tags)
        if kind == "squeeze":
            dims = pytree.tree_leaves(args[1]) if len(args) > 1 else range(args[0].rank)
            self._squeezes.keep(node, [args[0].shape[dim] for dim in dims if args[0].rank])
        aten_node = AtenNode(self.builder, kind, node.target._overloadname, title, each_fake, self._sizes, self._loops)
        keywords = {key: each for key, each in kwargs.items() if key not in PLACEMENT}
        results = converter_for(node)(aten_node, *narrowed_operands(node, args), **keywords)
        typed = [
            each
            and self._typed(narrowed_result(node, args, each, fake.dtype) if wraps_around(fake.dtype) else each, fake)
            for each, fake in zip(results if isinstance(results, list) else [results], each_fake)
        ]
        return typed if isinstance(fakes, tuple | list) else typed[0]

    def _typed(self, tensor: Tensor, fake: Any) -> Tensor:
        """A converter's result, with the shape and the element type of the trace's `fake` tensor."""
        traced = real_shape(fake)
        expect(tensor.rank == len(traced), f"it gives {tensor}, where PyTorch gives the shape {list(traced)}")
        shape = tuple(map(self._sizes.reconciled, tensor.shape, traced))
        return cast(tensor.pipe("reshape", shape), dtype_of(fake.dtype))


def _own_symbol(size: Any) -> Any:
    """The symbol that an input's size started out as, before PyTorch tied it to anything. A fixed size has none."""
    return size.node._expr if isinstance(size, torch.SymInt) and size.node._expr.is_Symbol else None


def _real_users(node: Any) -> Iterator[Any]:
    """The nodes that give tensors from a number, or from arithmetic on it."""
    for user in node.users:
        if _is_size(user):
            yield from _real_users(user)
        elif name_of(user.target) not in IGNORED:
            yield user


def _is_read(node: Any) -> bool:
    """Whether a node gives the one element of a tensor as a number."""
    return name_of(node.target) in READS


def _is_size(node: Any) -> bool:
    """Whether a node gives a Python number, symbolic or not, and not a tensor."""
    return isinstance(node.meta.get("val"), (*_SYMBOLIC, int, float))

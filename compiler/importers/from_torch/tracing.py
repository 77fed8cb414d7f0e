"""Runs `torch.export` on a module, with its dynamic axes as free as PyTorch can leave them."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx.experimental._config
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.aliases import Aliases
from cgraph.compiler.importers.from_torch.assumptions import Assumptions
from cgraph.compiler.importers.from_torch.disguise import Disguise
from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.node import CONVERTERS, IGNORED, name_of
from cgraph.compiler.importers.from_torch.opaque import Opaque
from cgraph.compiler.importers.refusals import failure

# By now the module is known to keep no state in its attributes.
_HARMLESS_WARNINGS = r"The tensor attributes? .* assigned during export|.*LeafSpec"


@dataclass(frozen=True)
class Example:
    """A tensor among the arguments. `dims` has the names that the user gave to its dynamic axes."""

    name: str
    dims: Mapping[int, str]


@dataclass(frozen=True)
class Trace:
    """A module as `torch.export` saw it.

    program: in operators that have converters, as far as can be.
    examples: its tensor inputs, in order.
    assumed: the SymPy conditions on sizes under which the module takes this path.
    """

    program: Any
    examples: list[Example]
    assumed: list[Any]


def traced(eager: Eager, dynamic_shapes: Any) -> Trace:
    """Exports the module, with its symbolic sizes disguised as plain ones or, if that fails, without."""
    disguise = Disguise(eager.start.namespaces.values())
    eager.reset()
    try:
        try:
            return _traced(eager, dynamic_shapes, disguise)
        except Exception:
            if not disguise.used:
                raise
        # Code that knows of symbolic sizes may keep for plain ones what no trace can do, such as a cache by size.
        return _traced(eager, dynamic_shapes, Disguise([]))
    except Exception as error:  # it has run the module's own code
        reason = f"{type(error).__name__}: {error}".strip()
        raise failure(f"`torch.export` cannot trace `{eager.root.title}`: {reason}") from error


def _traced(eager: Eager, dynamic_shapes: Any, disguise: Disguise) -> Trace:
    """One attempt to export the module, and to decompose the operators that have no converter."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection`
        dynamic_shapes = dynamic_shapes.dynamic_shapes(eager.root, eager.call.args, eager.call.kwargs)
    # With a named `Dim`, PyTorch fails unless it can prove all that its kernels assume. The program checks instead.
    relaxed = pytree.tree_map_only(torch.export.Dim, lambda dim: torch.export.Dim.DYNAMIC, dynamic_shapes)

    def export(tensors: Sequence[Any]) -> tuple[Any, Assumptions]:
        eager.start.restore()
        _make_buffers(eager)
        assumptions = Assumptions()
        args, kwargs = eager.arguments(tensors)
        with disguise.worn(), Opaque(), assumptions.noting(), Aliases():
            return torch.export.export(eager.root, args, kwargs, dynamic_shapes=relaxed, strict=False), assumptions

    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # or an axis of 1 would be frozen
    with oblivious, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=_HARMLESS_WARNINGS)
        program, assumptions = export(eager.examples)
        if not all(_is_ready(node.target) for node in program.graph.nodes if node.op == "call_function"):
            if wider := _without_ones(program, eager.examples, assumptions.tests):
                with contextlib.suppress(Exception):  # another size may be tied to one of them
                    program, assumptions = export(wider)
            rules = torch.export.default_decompositions().items()
            assumptions.decomposing = True
            with Opaque(), assumptions.noting():
                program = program.run_decompositions({op: f for op, f in rules if name_of(op) not in CONVERTERS})
    return Trace(program, list(_examples(eager.call.arguments, dynamic_shapes)), assumptions.tests)


def _make_buffers(eager: Eager) -> None:
    """Makes buffers of the attributes that are written in place, which `torch.export` allows only for buffers."""
    for module in eager.root.modules():
        for name in [name for name, value in vars(module).items() if id(value) in eager.overwritten]:
            module.register_buffer(name, vars(module).pop(name), persistent=False)


def _without_ones(program: Any, examples: Sequence[Any], assumed: Sequence[Any]) -> list[Any] | None:
    """The examples with 2 for each dynamic 1 that the module did not look at, and that decomposing would freeze.

    It is `None` if there is no such axis.
    """
    seen = set().union(*(test.free_symbols for test in assumed))

    def widened(example: Any, traced: Any) -> Any:
        free = [
            isinstance(size, torch.SymInt) and seen.isdisjoint(size.node.expr.free_symbols) for size in traced.shape
        ]
        return example.expand([2 if size == 1 and is_free else size for size, is_free in zip(example.shape, free)])

    wider = [widened(example, node.meta["val"]) for example, node in zip(examples, tensor_inputs(program), strict=True)]
    return wider if any(a.shape != b.shape for a, b in zip(wider, examples)) else None


def tensor_inputs(program: Any) -> list[Any]:
    """The placeholders of the examples."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    given = (
        node for node, spec in zip(nodes, program.graph_signature.input_specs) if spec.kind == InputKind.USER_INPUT
    )
    return [node for node in given if isinstance(node.meta["val"], torch.Tensor)]


def path_name(path: Any) -> str:
    """The name of a place in nested tuples and dictionaries: its keys, joined by `_`."""
    return "_".join(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path)


def _is_ready(target: Any) -> bool:
    """Whether an operator needs no decomposing.

    One that writes to a tensor, as with `out=`, has first to be replaced by ones that do not.
    """
    name = name_of(target)
    return name is None or name in IGNORED or (name in CONVERTERS and not target._schema.is_mutable)


def _examples(arguments: Mapping[str, Any], shapes: Any) -> Iterator[Example]:
    """The tensors among the arguments, each with the names that the user's dynamic `shapes` give to its axes."""
    by_name = shapes if isinstance(shapes, Mapping) else dict(zip(arguments, shapes or ()))
    for path, example in pytree.tree_leaves_with_path(dict(arguments)):
        if isinstance(example, torch.Tensor):
            axes: Any = by_name
            for key in path:
                try:
                    axes = key.get(axes)
                except (LookupError, TypeError, AttributeError):
                    axes = None
            dims = axes.items() if isinstance(axes, Mapping) else enumerate(axes or ())
            names = {axis % example.ndim: dim.__name__ for axis, dim in dims if isinstance(dim, torch.export.Dim)}
            yield Example(path_name(path), names)

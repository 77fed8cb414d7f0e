"""Runs `torch.export` on a module, with its dynamic axes as free as PyTorch can leave them."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.export._trace
import torch.fx.experimental._config
from torch.export.dynamic_shapes import _DimHint
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch import scans
from cgraph.compiler.importers.from_torch.eager import Eager
from cgraph.compiler.importers.from_torch.node import CONVERTERS, IGNORED, READS, name_of
from cgraph.compiler.importers.from_torch.opaque import Opaque
from cgraph.compiler.importers.from_torch.places import Calls, place_of, shown
from cgraph.compiler.importers.from_torch.plans import Plan, Plans
from cgraph.compiler.importers.from_torch.shape_rules import exact_slices
from cgraph.compiler.importers.from_torch.tracing.algebra import short_sizes
from cgraph.compiler.importers.from_torch.tracing.aliases import Aliases
from cgraph.compiler.importers.from_torch.tracing.assertions import Assertions, ValueBranch
from cgraph.compiler.importers.from_torch.tracing.assumptions import Assumption, Assumptions
from cgraph.compiler.importers.from_torch.tracing.disguise import Disguise
from cgraph.compiler.importers.from_torch.tracing.loops import Loops
from cgraph.compiler.importers.from_torch.tracing.packing import Packing, expect_unpacked, skip_round_trips
from cgraph.compiler.importers.from_torch.tracing.peeling import tidy_loops
from cgraph.compiler.importers.from_torch.tracing.sequences import Sequences
from cgraph.compiler.importers.from_torch.tracing.values import Values
from cgraph.compiler.importers.refusals import failure
from cgraph.grammar.diagnostics import CompileError, Mistake

# By now the module is known to keep no state in its attributes.
_HARMLESS_WARNINGS = r"The tensor attributes? .* assigned during export|.*LeafSpec"
_BRANCH_HELP = "compute both sides and choose with `torch.where`, or import each side as a model of its own"
_NUMBER_HELP = "keep the value in a tensor, as with a mask, or pass it to `forward` as a plain number"
_TRACE_HELP = "a trace has no values, so use only PyTorch's operators on tensors, or move this step out of the module"


@dataclass(frozen=True)
class Example:
    """A tensor among the arguments. `dims` has the `Dim` that the user gave to each of its dynamic axes."""

    name: str
    dims: Mapping[int, Any]


@dataclass(frozen=True)
class Trace:
    """A module as `torch.export` saw it.

    program: in operators that have converters, as far as can be.
    examples: its tensor inputs, in order.
    assumed: the conditions on sizes under which the module takes this path.
    pins: for each of PyTorch's symbols that was left with one value, the place that did that.
    choices: the outcomes that it gave to the branches on measured sizes.
    plans: those of its loops, which the graph has the places of.
    """

    program: Any
    examples: list[Example]
    assumed: list[Assumption]
    pins: Mapping[Any, str]
    choices: Sequence[bool]
    plans: Sequence[Plan]


def traced(eager: Eager, tensors: Sequence[Any], dynamic_shapes: Any, choices: Sequence[bool], plans: Plans) -> Trace:
    """Exports the module's call on `tensors`, with symbolic sizes disguised as plain ones or, if that fails, not."""
    namespaces, assertions = [*eager.start.namespaces.values(), vars(scans)], Assertions(choices)
    disguise = Disguise(namespaces)
    expect_unpacked(dict(eager.call.arguments))
    eager.reset()
    while True:
        try:
            return _traced(eager, tensors, dynamic_shapes, disguise, assertions, plans)
        except Exception as error:  # it has run the module's own code
            if isinstance(error, TypeError) and not disguise.bare:  # such as for `dtype=float`
                disguise = Disguise(namespaces, bare=("int", "float"))
            elif disguise.used and not isinstance(error, ValueBranch | Mistake):
                # Code that knows of symbolic sizes may keep for plain ones what no trace can do, such as a cache.
                disguise = Disguise([], bare=("int", "float"))
            else:
                raise _explained(error, eager) from error


def _explained(error: Exception, eager: Eager) -> CompileError:
    """The error for a trace that failed: the cause in a line, its place in the module's code, and a way out."""
    place = place_of(error)
    if isinstance(error, ValueBranch):
        reason, help, place = "it branches on a tensor's values", _BRANCH_HELP, str(error)
    elif isinstance(error, GuardOnDataDependentSymNode):
        reason, help = "it needs a size or a plain number that depends on a tensor's values", _NUMBER_HELP
    elif isinstance(error, Mistake):
        reason, help = error.message, error.help or _TRACE_HELP
    else:
        reason = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        help = (
            _TRACE_HELP if place else "see that `dynamic_shapes` has an entry for each argument, as `torch.export` asks"
        )
    return failure(f"`torch.export` cannot trace `{eager.root.title}`: {reason}", help, shown(place))


def _traced(
    eager: Eager, tensors: Sequence[Any], dynamic_shapes: Any, disguise: Disguise, assertions: Assertions, plans: Plans
) -> Trace:
    """One attempt to export the module, and to decompose the operators that have no converter."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection`
        dynamic_shapes = dynamic_shapes.dynamic_shapes(eager.root, eager.call.args, eager.call.kwargs)
    # With any other `Dim`, PyTorch fails unless it can prove all that its kernels assume. The program checks instead.
    relaxed = pytree.tree_map_only(_is_dynamic, lambda dim: torch.export.Dim.AUTO, dynamic_shapes)
    steps: dict[Any, Plan] = {}

    def export(tensors: Sequence[Any]) -> tuple[Any, Assumptions]:
        eager.start.restore()
        _make_buffers(eager)
        assumptions = Assumptions(assertions)
        values = Values(eager.root, assumptions)
        args, kwargs = eager.arguments(tensors)
        packing = Packing().standing_in()
        steps.clear()
        loops = Loops(eager.root, plans, assumptions, steps)
        sequences = Sequences(loops, plans)
        disguise.looping = sequences.builtins
        answering, noting = values.answering(), assumptions.noting()
        aliases = Aliases(eager.keeps_dropout)
        with disguise.worn(), Opaque(), packing, answering, noting, aliases, Calls(), loops.rolling(), sequences:
            return torch.export.export(eager.root, args, kwargs, dynamic_shapes=relaxed, strict=False), assumptions

    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # or an axis of 1 would be frozen
    with oblivious, exact_slices(steps), short_sizes(), _quietly():
        program, assumptions = assertions.passed(lambda: export(tensors))
        if not all(_is_ready(node.target) for node in program.graph.nodes if node.op == "call_function"):
            if wider := _without_ones(program, tensors, assumptions.made):
                with contextlib.suppress(Exception):  # another size may be tied to one of them
                    program, assumptions = assertions.passed(lambda: export(wider))
            rules = torch.export.default_decompositions().items()
            assumptions.decomposing = True
            program.example_inputs = None  # or PyTorch would run all its own guards, and they would be noted
            with Opaque(), assumptions.noting():
                program = program.run_decompositions({op: f for op, f in rules if name_of(op) not in CONVERTERS})
    skip_round_trips(program.graph)
    tidy_loops(program)
    examples = list(_examples(eager.call.arguments, dynamic_shapes))
    return Trace(program, examples, assumptions.made, assumptions.pins, assertions.choices, [*plans.by_site.values()])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keeps PyTorch from printing its account of a failed trace, which has the whole graph in it."""
    silent = mock.patch.object(torch.export._trace, "print", lambda *args, **kwargs: None, create=True)
    loggers = map(logging.getLogger, ("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording"))
    with contextlib.ExitStack() as stack, silent, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=_HARMLESS_WARNINGS)
        for logger in loggers:
            stack.enter_context(mock.patch.object(logger, "disabled", True))
        yield


def _is_dynamic(dim: object) -> bool:
    return isinstance(dim, torch.export.Dim) or (isinstance(dim, _DimHint) and dim.type != torch.export.Dim.STATIC.type)


def _make_buffers(eager: Eager) -> None:
    """Makes buffers of the attributes that are written in place, which `torch.export` allows only for buffers."""
    for module in eager.root.modules():
        for name in [name for name, value in vars(module).items() if id(value) in eager.overwritten]:
            module.register_buffer(name, vars(module).pop(name), persistent=False)


def _without_ones(program: Any, examples: Sequence[Any], assumed: Sequence[Assumption]) -> list[Any] | None:
    """The examples with 2 for each dynamic 1 that the module did not look at, and that decomposing would freeze.

    It is `None` if there is no such axis.
    """
    seen = set().union(*(each.test.free_symbols for each in assumed))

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
    return name is None or name in (*IGNORED, *READS) or (name in CONVERTERS and not target._schema.is_mutable)


def _examples(arguments: Mapping[str, Any], shapes: Any) -> Iterator[Example]:
    """The tensors among the arguments, each with what the user's dynamic `shapes` say of its axes."""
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
            yield Example(path_name(path), {axis % example.ndim: dim for axis, dim in dims if _is_dynamic(dim)})

"""Runs `torch.export` on a module, with its dynamic axes as free as PyTorch can leave them."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.fx.experimental._config
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.assumptions import Assumptions
from cgraph.compiler.importers.from_torch.node import CONVERTERS, IGNORED, name_of
from cgraph.compiler.importers.from_torch.opaque import Opaque
from cgraph.compiler.importers.refusals import failure

# Recurrent layers and `weight_norm` assign to their weights at each call. Any other attribute may be a lost state.
_HARMLESS_WARNINGS = r"The tensor attributes? (self\.\S*weight\S* )+(was|were) assigned|.*LeafSpec"


@dataclass(frozen=True)
class Example:
    """A tensor among the arguments. `dims` has the names that the user gave to its dynamic axes."""

    name: str
    dims: Mapping[int, str]


def unwrapped(module: Any) -> Any:
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel) or (
        isinstance(module, torch.nn.Module) and "_orig_mod" in module._modules
    ):
        module = module._modules.get("_orig_mod", module._modules.get("module"))
    if not isinstance(module, torch.nn.Module):
        raise failure(f"`from_torch` takes an `nn.Module`, found {type(module).__name__}")
    return module


def exported(
    module: Any, example_inputs: Any, dynamic_shapes: Any, assumptions: Assumptions
) -> tuple[Any, list[Example]]:
    """The program, in operators that have converters as far as can be, and its tensor inputs in order."""
    try:
        call = _bound(module, example_inputs)
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection`
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, call.args, call.kwargs)
        # With a named `Dim`, PyTorch fails unless it can prove all that its kernels assume. The program checks instead.
        relaxed = pytree.tree_map_only(torch.export.Dim, lambda dim: torch.export.Dim.DYNAMIC, dynamic_shapes)
        # An example that is given twice would become one input.
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (call.args, call.kwargs))
        with _exporting(module), assumptions.noting():
            program = torch.export.export(module, args, kwargs, dynamic_shapes=relaxed, strict=False)
            if not all(_is_ready(node.target) for node in program.graph.nodes if node.op == "call_function"):
                rules = torch.export.default_decompositions().items()
                assumptions.decomposing = True
                program = program.run_decompositions({op: f for op, f in rules if name_of(op) not in CONVERTERS})
        return program, list(_examples(call.arguments, dynamic_shapes))
    except Exception as error:  # it has run the module's own code
        reason = f"{type(error).__name__}: {error}".strip()
        raise failure(f"`torch.export` cannot trace `{type(module).__name__}`: {reason}") from error


def path_name(path: Any) -> str:
    """Of a place in nested tuples and dictionaries."""
    return "_".join(str(getattr(key, "key", getattr(key, "name", getattr(key, "idx", "")))) for key in path)


def _is_ready(target: Any) -> bool:
    """An operator that writes to a tensor, as with `out=`, has first to be replaced by ones that do not."""
    name = name_of(target)
    return name is None or name in IGNORED or (name in CONVERTERS and not target._schema.is_mutable)


def _bound(module: Any, examples: Any) -> inspect.BoundArguments:
    examples = pytree.tree_map_only(np.ndarray, torch.tensor, examples)
    signature = inspect.signature(module.forward)
    if isinstance(examples, Mapping):
        return signature.bind(**examples)
    return signature.bind(*examples) if isinstance(examples, tuple | list) else signature.bind(examples)


@contextlib.contextmanager
def _exporting(module: Any) -> Iterator[None]:
    """In evaluation mode, and with no axis frozen because it is 1 in the example."""
    modes = {each: each.training for each in module.modules()}
    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
    try:
        with torch.no_grad(), oblivious, Opaque(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=_HARMLESS_WARNINGS)
            module.eval()
            yield
    finally:
        for each, training in modes.items():
            each.training = training


def _examples(arguments: Mapping[str, Any], shapes: Any) -> Iterator[Example]:
    by_name = shapes if isinstance(shapes, Mapping) else dict(zip(arguments, shapes or ()))
    for path, example in pytree.tree_leaves_with_path(dict(arguments)):
        if isinstance(example, torch.Tensor):
            axes: Any = by_name
            for key in path:
                with contextlib.suppress(LookupError, TypeError, AttributeError):
                    axes, outer = None, axes
                    axes = key.get(outer)
            dims = axes.items() if isinstance(axes, Mapping) else enumerate(axes or ())
            names = {axis % example.ndim: dim.__name__ for axis, dim in dims if isinstance(dim, torch.export.Dim)}
            yield Example(path_name(path), names)

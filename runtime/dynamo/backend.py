"""The back end of `torch.compile(module, backend="cgraph")`.

It divides each graph that Dynamo captures into stretches that are imported, and nodes that stay in PyTorch. That
happens at the graph's first call, which has real tensors to import with. The logger "cgraph" says what went where.
"""

from __future__ import annotations

import bisect
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cgraph.compiler.gradients.training import Mode
from cgraph.compiler.importers.refusals import failure
from cgraph.compiler.ops.training import InferenceOnly
from cgraph.grammar.diagnostics import Code, CompileError, Diagnostic, quoted
from cgraph.runtime.compiling import from_torch
from cgraph.runtime.dynamo import capture
from cgraph.runtime.dynamo.stretches import (
    Importable,
    Stretch,
    does_work,
    in_running_order,
    name_of,
    place_of,
    possible_ends,
)
from cgraph.runtime.errors import InputError
from cgraph.runtime.options import check_options
from cgraph.runtime.training.module import Runner, device_of, weight_tensors

_LOG = logging.getLogger("cgraph")
_FROM_THE_MODULE = ("weights", "seed", "strict", "device", "graph")

_Step = tuple[Stretch, Callable[..., Sequence[Any]]]
"""A stretch, and the function from its inputs to its outputs."""


def backend(graph: Any, examples: Sequence[Any], options: Any = None, mode: str | None = None) -> Callable[..., Any]:
    """Gives the function that runs a captured graph. `options` are those of `compile`, and `mode` changes nothing."""
    options = options or {}
    check_options(options)
    if settled := [name for name in _FROM_THE_MODULE if name in options]:
        raise CompileError([Diagnostic(Code.OPTION, f"`torch.compile` takes {quoted(settled)} from the module")])
    return _Divided(graph, options)


capture.install()  # `torch.compile` imports this module before it captures anything


class _Divided:
    """Runs a graph a step at a time. It decides on each step when a call first comes to it."""

    def __init__(self, root: Any, options: Mapping[str, Any]) -> None:
        self._root, self._options, self._nodes = root, options, in_running_order(root)
        self._inputs = root.graph.find_nodes(op="placeholder")
        (self._end,) = root.graph.find_nodes(op="output")
        self._last_reads = {each: node for node in (*self._nodes, self._end) for each in node.all_input_nodes}
        self._steps: dict[int, tuple[_Step, list[Any]]] = {}  # by their first node's place, with what dies in each

    def __call__(self, *inputs: Any) -> Any:
        values, start = dict(zip(self._inputs, inputs, strict=True)), 0
        while start < len(self._nodes):
            if start not in self._steps:
                step = self._step(self._nodes[start:], values)
                self._steps[start] = step, [node for node in step[0].inputs if self._last_reads[node] in step[0].nodes]
            (stretch, run), dead = self._steps[start]
            values |= zip(stretch.outputs, run(*map(values.__getitem__, stretch.inputs)))
            start += len(stretch.nodes)
            for node in dead:
                del values[node]
        return torch.fx.node.map_arg(self._end.args[0], values.__getitem__)

    def _step(self, nodes: Sequence[Any], values: Mapping[Any, Any]) -> _Step:
        """The longest stretch from the first of these nodes on that can be imported, or else that node in PyTorch."""
        first, ends = nodes[0], possible_ends(nodes)
        refusals = {0: "it runs a graph of its own"} if isinstance(first.target, torch._ops.HigherOrderOperator) else {}

        @functools.cache
        def imported(place: int) -> _Imported | None:
            stretch = Stretch(self._root, nodes[: ends[place]])
            try:
                with torch.inference_mode(False):
                    return _Imported(stretch, [*map(values.__getitem__, stretch.inputs)], self._options)
            except CompileError as error:
                refusals[place] = "; ".join(part for each in error.diagnostics for part in (each.message, *each.notes))
                return None

        count = len(ends)
        if count and not imported(count - 1):
            count = bisect.bisect(range(count - 1), False, key=lambda place: not imported(place))
        if count and (taken := imported(count - 1)):
            if not taken.has_layers:  # it would gain little
                return taken.stretch, taken.stretch.run
            _LOG.info("cgraph runs %s to %s as:\n%s", place_of(first), place_of(taken.stretch.nodes[-1]), taken.source)
            return taken.stretch, taken
        if refusals and does_work(first):
            _LOG.warning("`%s` at %s stays in PyTorch: %s", name_of(first), place_of(first), refusals[0])
        alone = Stretch(self._root, [first])
        return alone, alone.run


class _Imported:
    """Runs a stretch as a model. Making one raises a `CompileError` if it cannot stand for the stretch."""

    def __init__(self, stretch: Stretch, values: Sequence[Any], options: Any) -> None:
        if not (stretch.outputs and all(isinstance(each, torch.Tensor) for each in values)):
            raise failure("it gives nothing, or reads a number that changes from call to call")
        self.stretch, self._device = stretch, device_of(values)
        module = Importable(stretch, values, spells_casts=torch.is_autocast_enabled(self._device.type))
        self._names, self._free, device = module.names, module.free, self._device
        examples = [values[place].detach().clone() for place in module.free]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part")  # that is said of our trial's copies
            self._layouts = _layouts(Importable(stretch, values, spells_casts=False), examples)
            with torch.autocast(device.type, enabled=False):
                model = from_torch(module.eval(), [examples], module.dynamic_shapes, device="cpu", **options)
        for op in (node.op for node in model._parsed if isinstance(node.op, InferenceOnly)):
            raise failure(op.reason)
        self._runner, self.source = Runner(model), model.source
        self.has_layers = any(node.op.is_layer for node in model._parsed)
        tensors = weight_tensors(model).items()
        self._constants = {name: each.to(device) for name, each in tensors if name not in module.names.values()}

    def __call__(self, *values: Any) -> Sequence[Any]:
        weights = self._constants | {name: values[place] for place, name in self._names.items()}
        try:
            with torch.autocast(self._device.type, enabled=False):  # the program has its casts already
                results = self._runner([values[place] for place in self._free], {}, weights, Mode(training=True))
        except InputError as error:  # Dynamo lets through some sizes that the import did not see
            _LOG.warning("a call of %s stays in PyTorch: %s", place_of(self.stretch.nodes[0]), error)
            return self.stretch.run(*values)
        results = results if isinstance(results, tuple) else (results,)
        return [layout(result) for layout, result in zip(self._layouts, results, strict=True)]


def _layouts(module: Any, examples: Sequence[Any]) -> list[Callable[[Any], Any]]:
    """For each output, what gives a result the type, device and order of axes in memory that PyTorch gives it.

    It refuses a stretch that has effects, or results that share memory, since a model's results are new tensors.
    """
    inputs = [each.clone() for each in examples]
    given = [*inputs, *module.parameters()]
    versions = [each._version for each in given]
    with torch.no_grad(), torch.random.fork_rng([each.device for each in given if each.is_cuda][:1]):
        outputs = module.train()(inputs)
    if versions != [each._version for each in given]:
        raise failure("it writes to a tensor that was there before")
    places = [each.untyped_storage().data_ptr() for each in (*given, *outputs) if each.numel()]
    if len(set(places)) < len(places):
        raise failure("its results share memory")
    if any(each.is_complex() for each in (*given, *outputs)):
        raise failure("it takes or gives a complex tensor")
    return [functools.partial(_laid_out, each.dtype, each.device, each.dim_order()) for each in outputs]


def _laid_out(dtype: Any, device: Any, order: Sequence[int], result: Any) -> Any:
    inverse = [*map(order.index, range(len(order)))]
    result = result.to(device, dtype)
    return result if inverse == sorted(inverse) else result.permute(order).contiguous().permute(inverse)

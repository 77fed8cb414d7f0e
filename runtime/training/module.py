"""`Model.to_torch`: a model as an `nn.Module`, with its kernels inside PyTorch's autograd.

The weights are inputs of every call, so no copy of one can be stale, and an update compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from cgraph.compiler.gradients.derivative import Sources
from cgraph.compiler.gradients.training import SEED, SEED_LIMIT, Mode, running_statistics
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.sizes import Dims
from cgraph.compiler.ir.types import Array, DType
from cgraph.runtime.backends import Backends
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.errors import InputError, WeightError
from cgraph.runtime.training.passes import Passes
from cgraph.runtime.weights.loading import COUNTER

_PRECISIONS = {getattr(torch, dtype.numpy_name): dtype.value for dtype in DType if dtype.is_float}
_REMEMBERED_MODELS, _REMEMBERED_PASSES = 8, 32


class Model(Protocol):
    """What a module needs of the `cgraph.Model` that makes it."""

    _parsed: Graph
    _backends: Backends
    _outputs: Callable[..., Any]

    @property
    def weights(self) -> Mapping[str, Array]: ...

    @property
    def device(self) -> str: ...

    def _arguments(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], Dims]: ...

    def _elsewhere(self, precision: str | None, device: str) -> Model: ...


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Holds the weights whose names start alike. Calling it gives them, so that hooks such as pruning's run."""

    def __init__(self) -> None:
        super().__init__()
        self._own_weights: list[str] = []
        self._own_layers: list[str] = []

    def forward(self) -> list[tuple[str, Any, bool]]:
        return [*self._weights()]

    def _weights(self) -> Iterator[tuple[str, Any, bool]]:
        """The name and tensor of each weight here and within, and whether the layer that has it is in training."""
        for name in self._own_weights:
            tensor = self._parameters.get(name, self._buffers.get(name))
            yield name, getattr(self, name) if tensor is None else tensor, self.training
        for prefix in self._own_layers:
            if not isinstance(layer := self._modules.get(prefix), Layer):
                raise WeightError(
                    f"the layer `{prefix}` only holds weights, and cannot be replaced; change the program"
                )
            yield from ((f"{prefix}.{name}", *rest) for name, *rest in layer())  # type: ignore[misc]

    def _add_weight(self, name: str, tensor: Any) -> None:
        """It fills PyTorch's tables itself, since a weight may have the name of an attribute, such as `type`."""
        prefix, dot, rest = name.partition(".")
        if not dot:
            (self._parameters if isinstance(tensor, torch.nn.Parameter) else self._buffers)[name] = tensor
            self._own_weights.append(name)
            return
        if prefix not in self._modules:
            self._modules[prefix] = Layer()
            self._own_layers.append(prefix)
        self._modules[prefix]._add_weight(rest, tensor)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Passes over the count of batches that PyTorch's own batch norms have."""
        if COUNTER not in self._own_weights:
            state.pop(prefix + COUNTER, None)
        super()._load_from_state_dict(state, prefix, *rest)


class Module(Layer):
    """Runs a model on its own parameters and buffers: on their device, and at autocast's precision if that is on."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._runner, trained = Runner(model), Sources.every(model._parsed).weights
        for name, tensor in weight_tensors(model).items():
            self._add_weight(name, torch.nn.Parameter(tensor) if name in trained else tensor)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        found = [*self._weights()]
        exceptions = (name for name, _, training in found if training != self.training)
        mode = Mode(self.training, frozenset(self._runner.statistics.intersection(exceptions)))
        return self._runner(inputs, named, {name: tensor for name, tensor, _ in found}, mode)

    def extra_repr(self) -> str:
        return repr(self._runner.model)


class Runner:
    """Calls a model on tensors that stand for its weights. It compiles each way of doing so when it first meets it."""

    def __init__(self, model: Model) -> None:
        self.model, self.statistics = model, running_statistics(model._parsed)
        self._models: Lru[Model] = Lru(_REMEMBERED_MODELS)
        self._passes: Lru[Passes] = Lru(_REMEMBERED_PASSES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model,)

    def __deepcopy__(self, memo: object) -> Runner:
        return self

    def __call__(self, inputs: Sequence[Any], named: Mapping[str, Any], weights: Mapping[str, Any], mode: Mode) -> Any:
        device = device_of([*weights.values(), *inputs, *named.values()], self.model.device)
        place = self._precision(weights, device), str(device) if device.type == "cuda" else "cpu"
        model = self._models.get(place, lambda: self.model._elsewhere(*place))
        arrays, dims = model._arguments(inputs, named)
        tensors = {name: _as_tensor(name, array) for name, array in zip(model._parsed.inputs, arrays)}
        _expect_fit(model, tensors, weights, device)
        sources = Sources(*(_wanting_gradients(each) for each in (tensors, weights)))
        passes = self._passes.get(
            (place, sources, mode), lambda: Passes(model._parsed, model._backends, sources, mode, live=True)
        )
        seeds = [torch.randint(SEED_LIMIT, SEED.shape, device=device)] if passes.has_seed else []
        read = [*tensors.values(), *seeds, *map(weights.__getitem__, passes.weights)]
        wanted = [*map(tensors.__getitem__, sources.inputs), *map(weights.__getitem__, sources.weights)]
        outputs = _Call.apply(passes, dims, read, *wanted)
        count = len(outputs) - len(passes.moved)
        with torch.no_grad():
            for name, value in zip(passes.moved, outputs[count:]):
                weights[name].copy_(value)
        return model._outputs(*outputs[:count])

    def _precision(self, weights: Mapping[str, Any], device: Any) -> str | None:
        """That of autocast, or that which the weights have been converted to. `None` is the model's own."""
        declared = self.model._parsed.weights
        name = next((name for name, value in declared.items() if value.dtype.is_float), None)
        held = _PRECISIONS.get(weights[name].dtype) if name else None
        if torch.is_autocast_enabled(device.type) and held != DType.F64:
            return _PRECISIONS[torch.get_autocast_dtype(device.type)]
        return held if name and held not in (declared[name].dtype, declared[name].dtype.compute_type) else None


def device_of(values: Sequence[Any], default: str = "cpu") -> Any:
    """Where the first float tensor lies. A scalar comes last, since PyTorch lets one stay on the CPU."""
    floats = [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]
    return min(floats, key=lambda each: not each.ndim).device if floats else torch.device(default)


def weight_tensors(model: Model) -> dict[str, Any]:
    """Copies of a model's weights on its device, with halves as f32."""
    types = {name: value.dtype.compute_type.numpy for name, value in model._parsed.weights.items()}
    return {
        name: torch.tensor(np.asarray(each, types[name]), device=model.device) for name, each in model.weights.items()
    }


def _as_tensor(name: str, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return torch.tensor(np.ascontiguousarray(array).reshape(array.shape))
    if not isinstance(array, torch.Tensor):
        raise InputError(f"the input `{name}` must be a PyTorch tensor, found {type(array).__name__}")
    return array


def _expect_fit(model: Model, inputs: Mapping[str, Any], weights: Mapping[str, Any], device: Any) -> None:
    """Checks what PyTorch lets a caller change: a weight's shape, and where the floats lie."""
    for name, value in model._parsed.weights.items():
        if weights[name].shape != value.shape:
            raise WeightError(f"`{name}` must have the shape {list(value.shape)}, found {list(weights[name].shape)}")
    for name, tensor in (*inputs.items(), *weights.items()):
        if tensor.device != device and tensor.is_floating_point() and (tensor.ndim or tensor.requires_grad):
            raise InputError(f"`{name}` is on {tensor.device}, but the module runs on {device}; move one with `to`")


def _wanting_gradients(tensors: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, each in tensors.items() if each.requires_grad) if torch.is_grad_enabled() else ()


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """One call. Autograd is given only the tensors that want gradients, which are also among those that are `read`."""

    @staticmethod
    def forward(context: Any, passes: Passes, dims: Dims, read: Sequence[Any], *sources: Any) -> tuple[Any, ...]:
        forward = passes.forward(read, dims)
        # With no tensor among its inputs, a back end gives NumPy's arrays.
        outputs = tuple(map(torch.as_tensor, (*forward.results, *forward.statistics.values())))
        context.passes, context.dims = passes, dims
        context.save_for_backward(*forward.saved)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(each for place, each in enumerate(outputs) if place not in passes.varying))
        return outputs

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise InputError("cgraph has no second derivatives, so its gradients cannot be taken with `create_graph`")
        given = {place: each for place, each in enumerate(cotangents) if each is not None}
        return None, None, None, *context.passes.backward(context.saved_tensors, given, context.dims)

"""Runs the module itself on real tensors, as the reference for its import, and leaves it as it was."""

import contextlib
import inspect
import operator
import pickle
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from cgraph.compiler.importers.from_torch.scans import plain_scans
from cgraph.compiler.importers.from_torch.snapshots import Snapshot
from cgraph.compiler.importers.from_torch.wrappers import Root, plain_wrappers
from cgraph.compiler.importers.refusals import expect, refusal
from cgraph.compiler.ir.sizes import Shape
from cgraph.grammar.diagnostics import Mistake


class Eager:
    """A module in evaluation mode, and the example of a call.

    examples: the tensors among the call's arguments, in order.
    cards: the GPUs that it runs on.
    start: the state that the module was given in.
    settled: its state after a call on the example.
    may_take_lengths: whether some example is a vector of integers.
    stores: whether a call has been seen to leave anything behind.
    keeps_dropout: whether a trace is to have the dropouts, which do nothing in evaluation mode.
    overwritten: the `id` of each of the module's tensors that a call writes to in place.
    """

    def __init__(self, root: Root, call: inspect.BoundArguments) -> None:
        self.root, self.call = root, call
        self.start = self.settled = Snapshot(root)
        self._leaves, self._tree = pytree.tree_flatten((call.args, call.kwargs))
        self.examples = [each for each in self._leaves if isinstance(each, torch.Tensor)]
        self.cards = [*{each.device for each in (*self.examples, *root.parameters()) if each.is_cuda}]
        self._random = torch.Generator().manual_seed(0)
        self.may_take_lengths = any(map(_may_be_lengths, self.examples))
        self.stores = self.keeps_dropout = False
        self.overwritten: set[int] = set()

    def reset(self) -> None:
        """Makes the next call the module's first."""
        self.stores |= self.start.restore()

    def arguments(self, tensors: Sequence[Any]) -> Any:
        """The call's `args` and `kwargs` with copies of `tensors`, which the module may write to."""
        copies = (each.detach().clone() for each in tensors)
        return pytree.tree_unflatten(
            [next(copies) if isinstance(each, torch.Tensor) else each for each in self._leaves], self._tree
        )

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Keeps a call from moving the generators of random numbers, and from warning."""
        with torch.random.fork_rng(self.cards), warnings.catch_warnings(action="ignore"):
            yield

    def run(self, tensors: Sequence[Any], weights: Mapping[str, Any] | None = None) -> list[Any]:
        """Calls the module, with other `weights` if they are given, and gives the leaves of its result.

        Each call draws the same random numbers.
        """
        args, kwargs = self.arguments(tensors)
        with self.isolated():
            if weights:
                result = torch.func.functional_call(self.root, dict(weights), args, kwargs)
            else:
                result = self.root(*args, **kwargs)
        return [
            each.detach().clone() if isinstance(each, torch.Tensor) else each for each in pytree.tree_leaves(result)
        ]

    def attempt(self, tensors: Sequence[Any], weights: Mapping[str, Any] | None = None) -> list[Any] | None:
        """The leaves of the module's result, or `None` if it fails on these inputs."""
        with contextlib.suppress(Exception):
            return self.run(tensors, weights)
        return None

    def others(self, shapes: Sequence[Sequence[int]] | None = None) -> list[Any]:
        """Inputs with other values than the examples', from the same range, and with their `shapes` or others."""
        return list(map(self._other, self.examples, shapes or [each.shape for each in self.examples]))

    def accepted(self, shapes: Sequence[Sequence[int]]) -> list[Any] | None:
        """Other inputs of these shapes that the module runs on, if any are found. The module is reset afterwards.

        If the values as drawn do not do, each vector of integers is taken for lengths: sorted, and made to fit.
        """
        drawn = self.others(shapes)
        changes = ((old, new) for x, shape in zip(self.examples, shapes) for old, new in zip(x.shape, shape))
        attempts = [drawn]
        if self.may_take_lengths:
            for old, new in dict.fromkeys([(0, 0), *((old, new) for old, new in changes if old != new)]):
                attempts.append(
                    [
                        _as_lengths(x, new, e.max() == old) if _may_be_lengths(x) else x
                        for x, e in zip(drawn, self.examples)
                    ]
                )
        return next(filter(self._accepts, attempts), None)

    def seeds_itself(self) -> bool:
        """Whether a call seeds Python's or NumPy's random numbers, which then are the same in each call."""
        python, numpy, ends = random.getstate(), np.random.get_state(), []
        self.start.restore()  # from the trace
        for seed in range(2):
            random.seed(seed)
            np.random.seed(seed)
            self._accepts(self.examples)
            ends.append(random_states())
        random.setstate(python)
        np.random.set_state(numpy)
        return any(map(operator.eq, *ends))

    def dims(self, declared: Sequence[Shape], tensors: Sequence[Any] | None = None) -> dict[str, int]:
        """The values that some inputs, or else the examples, give to the dimensions in their `declared` shapes."""
        sizes = (pair for shape, each in zip(declared, tensors or self.examples) for pair in zip(shape, each.shape))
        return {str(size): found for size, found in sizes if str(size).isidentifier()}

    def nudged(self, tensor: Any, amount: float) -> Any:
        """The tensor with each float moved by up to `amount` of itself, and a little more, so that zeros move too."""
        if not tensor.is_floating_point():
            return tensor
        factor, offset = torch.rand(2, *tensor.shape, generator=self._random, device="cpu").to(tensor.device) * 2 - 1
        return (tensor * (1 + amount * factor) + amount**2 * offset).to(tensor.dtype)

    def _accepts(self, tensors: Sequence[Any]) -> bool:
        """Whether the module raises nothing on these inputs. A refusal by a scripted module's twin is not its own."""
        try:
            self.run(tensors)
        except Exception as error:
            return isinstance(error, Mistake)
        finally:
            self.reset()
        return True

    def _other(self, example: Any, shape: Sequence[int]) -> Any:
        values = example.detach().cpu().flatten() if example.numel() else example.new_zeros(1, device="cpu")
        drawn = values[torch.randint(len(values), tuple(shape), generator=self._random, device="cpu")]
        if example.is_floating_point():
            noise = torch.rand(tuple(shape), generator=self._random, device="cpu")
            drawn = drawn * (1 - noise / 2) if values.any() else noise
        return drawn.to(example)


def random_states() -> tuple[object, bytes]:
    """Those of Python's and NumPy's global generators."""
    return random.getstate(), pickle.dumps(np.random.get_state())


def _may_be_lengths(tensor: Any) -> bool:
    return bool(tensor.ndim == 1 and len(tensor) and tensor.dtype in (torch.int16, torch.int32, torch.int64))


def _as_lengths(vector: Any, steps: int, is_full: bool) -> Any:
    """Integers as lengths in falling order: of at most so many `steps`, if any, with a first row that may be full."""
    lengths = vector.sort(descending=True)[0].clamp(1, steps or None)
    if steps and is_full:
        lengths[0] = steps
    return lengths


@contextlib.contextmanager
def borrowed(root: Root, example_inputs: Any) -> Iterator[Eager]:
    """Lends the module in evaluation mode. Whatever happens to it meanwhile is undone at the end."""
    for name, tensor in (*root.root.named_parameters(), *root.root.named_buffers()):
        expect(not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)), f"`{name}` has no values yet")
    with torch.no_grad(), plain_wrappers(), plain_scans():
        given = Snapshot(root)
        try:
            yield Eager(_evaluating(root), _bound(root, example_inputs))
        finally:
            given.restore()
            given.clear_caches()


def _evaluating(root: Root) -> Root:
    try:
        root.eval()
    except Exception as error:  # it has run the module's own code
        raise refusal(f"it cannot be put in evaluation mode: {error}") from error
    return root


def _bound(root: Root, examples: Any) -> inspect.BoundArguments:
    """The user's example, which is one argument, a sequence or a mapping, bound to the parameters of `forward`."""
    examples = pytree.tree_map_only(np.ndarray, torch.tensor, examples)
    signature = inspect.signature(root.forward)
    try:
        if isinstance(examples, Mapping):
            return signature.bind(**examples)
        return signature.bind(*examples) if isinstance(examples, tuple | list) else signature.bind(examples)
    except TypeError as error:
        raise refusal(f"the example does not fit `forward{signature}`: {error}") from None

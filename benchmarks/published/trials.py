"""A trial: an imported program, with calls and what the model's own runtime gave for them.

Running one needs neither that runtime nor the model's package, so it can be saved and run on another machine.
"""

import json
import math
import re
import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from twins import lively_weight

import cgraph


@dataclass(frozen=True)
class Call:
    """Inputs, and the results that the model's own runtime gives for them.

    spreads: for each result, the mean norm of its change when the inputs are replaced by others.
    """

    inputs: list
    expected: list
    spreads: list

    @classmethod
    def of(cls, run, inputs, draw):
        """The call of `run` on `inputs`. `draw()` gives others, of which a small result needs several."""
        expected = run(inputs)
        count = 8 if min(each.size for each in expected) < 16 else 1
        spreads = np.mean([list(map(distance, expected, run(draw()))) for _ in range(count)], 0)
        return cls(inputs, expected, spreads.tolist())

    def error(self, results):
        """The largest error of a result, as a share of its spread. A result with no spread must be exact."""
        gaps = [distance(*pair) for pair in zip(results, self.expected, strict=True)]
        return max(gap / spread if spread else gap and math.inf for gap, spread in zip(gaps, self.spreads))


@dataclass(frozen=True)
class Trial:
    """A program and the calls to try it on.

    time: the dimension to try a stream along, if it has one.
    must_stream: whether a refusal to stream is a failure.
    batched: whether the calls are for `model.batched()`.
    """

    route: str
    source: str
    weights: dict
    calls: list
    time: str | None = None
    must_stream: bool = False
    batched: bool = False

    def run(self, **options):
        """The largest error of the calls, and the error of a stream or else the reason why there is none."""
        model = cgraph.compile_source(self.source, weights=self.weights, **options)
        model = model.batched() if self.batched else model
        whole = max(call.error(listed(model(*call.inputs))) for call in self.calls)
        if self.time is None:
            return whole, None
        try:
            results = streamed(model, self.time, self.calls[0].inputs)
        except cgraph.CompileError as error:
            if self.must_stream or error.diagnostics[0].code != "E0209":
                raise
            return whole, error.diagnostics[0].message
        if results is None:
            return whole, math.inf if self.must_stream else "a stream gives nothing until it ends"
        return whole, self.calls[0].error(results)

    def save(self, path):
        """Writes an `.npz` file, which has only the shape of a weight that `drawn` can give again."""
        shapes = {name: each.shape for name, each in self.weights.items() if is_drawn(name, each)}
        arrays = {f"weight {name}": each for name, each in self.weights.items() if name not in shapes}
        for number, call in enumerate(self.calls):
            arrays |= {f"input {number} {place}": each for place, each in enumerate(call.inputs)}
            arrays |= {f"expected {number} {place}": each for place, each in enumerate(call.expected)}
        fields = vars(replace(self, weights=shapes, calls=[call.spreads for call in self.calls]))
        np.savez_compressed(path, fields=np.array(json.dumps(fields).encode()), **arrays)

    @classmethod
    def load(cls, path):
        with np.load(path) as file:

            def under(prefix):
                return {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}

            saved = cls(**json.loads(file["fields"].item()))
            weights = {name: drawn(name, shape).numpy() for name, shape in saved.weights.items()} | under("weight ")
            calls = [
                Call([*under(f"input {number} ").values()], [*under(f"expected {number} ").values()], spreads)
                for number, spreads in enumerate(saved.calls)
            ]
        return replace(saved, weights=weights, calls=calls)


def drawn(name, shape):
    """A lively weight that depends only on its name and shape."""
    return lively_weight(name, tuple(shape), torch.Generator().manual_seed(zlib.crc32(name.encode())))


def is_drawn(name, array):
    return array.dtype == np.float32 and array.size and np.allclose(array, drawn(name, array.shape), 1e-6, 0)


def distance(a, b):
    """The norm of the difference. It is infinite if the shapes differ, or if there is a NaN."""
    if a.ndim != b.ndim:  # a program keeps a dynamic axis of 1 that a model squeezes
        a, b = a.squeeze(), b.squeeze()
    gap = np.linalg.norm(np.subtract(a, b, dtype=np.float64).ravel()) if a.shape == b.shape else math.inf
    return math.inf if np.isnan(gap) else float(gap)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def streamed(model, time, inputs):
    """The results of a stream that is given the inputs in three chunks, with the pieces joined.

    It is `None` if they all wait for the flush.
    """

    def axis(tensor):
        return next((place for place, size in enumerate(tensor.shape) if time in re.findall(r"\w+", str(size))), None)

    axes, named = {name: axis(each) for name, each in model.inputs.items()}, dict(zip(model.inputs, inputs))
    stream = model.stream(time, **{name: each for name, each in named.items() if axes[name] is None})
    chunks = {name: np.array_split(each, 3, axes[name]) for name, each in named.items() if axes[name] is not None}
    pieces = [stream.push(**dict(zip(chunks, parts))) for parts in zip(*chunks.values())] + [stream.flush()]
    if not any(each is not None and each.size for piece in pieces[:-1] for each in listed(piece)):
        return None
    return [
        parts[-1] if axis(output) is None else np.concatenate(parts, axis(output))
        for output, parts in zip(model.outputs.values(), zip(*map(listed, pieces)))
    ]

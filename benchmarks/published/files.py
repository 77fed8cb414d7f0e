"""Trials of ONNX files, against ONNX Runtime."""

import contextlib
import math
import re
from functools import partial

import numpy as np
import onnx
import onnxruntime

import cgraph
from published.trials import Call, Trial

ROWS = 64
"""The batch at which a file of fixed sizes is also tried."""
TIME = re.compile(r"seq|frame|time|len|^T$", re.IGNORECASE)


def files_in(folder):
    """For the name of each ONNX file under the folder, the function that makes its trial."""
    makers = {}
    for path in sorted(folder.rglob("*.onnx")):
        name = " ".join(path.relative_to(folder).parts)
        makers[name] = partial(file_trial, path)
        if not any(dynamic_axes(path).values()):
            makers[f"{name} at batch {ROWS}"] = partial(batched_trial, path)
    return makers


def file_trial(path):
    """Calls at the example's sizes, and with each dynamic size at some others that ONNX Runtime accepts."""
    model, example, run = opened(path)
    axes = dynamic_axes(path)
    # Axes with no name are taken to be one dimension if the example gives them one size.
    dims = [{axis: dim or each.shape[axis] for axis, dim in axes[name].items()} for name, each in example.items()]
    sizes = {dim: each.shape[axis] for own, each in zip(dims, example.values()) for axis, dim in own.items()}
    changes = [{dim: other} for dim, size in sizes.items() for other in (size + 3, 2 * size)]
    changes += [{dim: 1} for dim in sizes if sizes[dim] != 1 and any(own.get(0) == dim for own in dims)]
    calls, random = [], np.random.default_rng(0)
    for changed in ({}, *changes):
        shapes = [
            [changed.get(own.get(axis), size) for axis, size in enumerate(each.shape)]
            for own, each in zip(dims, example.values())
        ]
        draw = partial(like, example, shapes, random)
        with contextlib.suppress(Exception) if changed else contextlib.nullcontext():
            calls.append(Call.of(run, draw() if changed else [*example.values()], draw))
    symbols = (str(size) for each in model.inputs.values() for size in each.shape)
    return Trial("ONNX", model.source, dict(model.weights), calls, next(filter(TIME.search, symbols), None))


def batched_trial(path):
    """One call of many rows, each of which ONNX Runtime runs alone."""
    model, example, run = opened(path)

    def run_rows(inputs):
        return list(map(np.stack, zip(*map(run, zip(*inputs)))))

    def draw():
        return like(example, [(ROWS, *each.shape) for each in example.values()], random)

    random = np.random.default_rng(0)
    call = Call.of(run_rows, draw(), draw)
    return Trial("ONNX, `batched`", model.source, dict(model.weights), [call], batched=True)


def opened(path):
    """The imported model, an example of its inputs by name, and a function that runs the file on ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]

    def run(inputs):
        return session.run(None, {name: np.asarray(each) for name, each in zip(names, inputs)})

    if (case := path.with_suffix(".case.npz")).exists():
        with np.load(case) as arrays:
            example = {name: arrays[f"in.{name}"] for name in names}
    else:
        example = {each.name: made_up(each.type.tensor_type) for each in declared_inputs(path)}
    return cgraph.compile(path, device="cpu"), example, run


def declared_inputs(path):
    graph = onnx.load(path, load_external_data=False).graph
    weights = {each.name for each in graph.initializer}
    return [each for each in graph.input if each.name not in weights]


def dynamic_axes(path):
    """For each input, the name of the dimension of each dynamic axis, which may be empty."""
    shapes = {each.name: each.type.tensor_type.shape.dim for each in declared_inputs(path)}
    return {
        name: {axis: dim.dim_param for axis, dim in enumerate(shape) if dim.dim_value <= 0}
        for name, shape in shapes.items()
    }


def made_up(declared):
    shape = [dim.dim_value if dim.dim_value > 0 else 64 if axis else 1 for axis, dim in enumerate(declared.shape.dim)]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    return np.asarray(np.random.default_rng(0).random(shape), dtype)


def like(example, shapes, random):
    """Inputs of these shapes, made of runs of the example's values from random starts, so that speech stays speech."""

    def filled(array, shape):
        starts = random.integers(array.size, size=math.prod(shape) // array.size + 1)
        return np.resize([np.roll(array.ravel(), start) for start in starts], shape)

    return list(map(filled, example.values(), shapes))

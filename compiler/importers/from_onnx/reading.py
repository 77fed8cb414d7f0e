"""Reads an ONNX file, with its external data, into one graph that calls no function."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from cgraph.compiler.importers.budget import ImportBudget, Overspent
from cgraph.compiler.importers.from_onnx.functions import inlined
from cgraph.compiler.importers.refusals import failure
from cgraph.grammar.diagnostics import Mistake


def read(path: Path) -> tuple[Any, ImportBudget, tuple[Path, ...]]:
    """The model, what is left of the budget for its size, and the files that were read."""
    try:
        data = path.read_bytes()
        model = onnx.load_model_from_string(data)
        budget = ImportBudget(len(data))
        del data
        if not model.graph.output:
            raise ValueError("it has no graph with outputs")
        if any(isinstance(part, bytes) for part in _parts(model.graph, *model.functions)):
            raise ValueError("one of its names is not UTF-8")
        model = inlined(model, budget) if model.functions else model
    except OSError as error:
        raise failure(f"cannot read `{path}`: {error.strerror}") from None
    except (Mistake, Overspent) as error:
        raise failure(f"cannot import `{path}`: {error}") from None
    except Exception as error:  # damage surfaces from protobuf and from ONNX's C++
        raise failure(f"`{path}` is damaged, or is not an ONNX file: {error}") from None
    try:
        external = _load_external_data(model.graph, path.absolute().parent, budget)
    except Overspent as error:
        raise failure(f"cannot import `{path}`: with its external data, {error}") from None
    except Exception as error:
        help = "its data must be in ordinary files in the model's own folder"
        raise failure(f"cannot read the external data of `{path}`: {error}", help) from None
    return model, budget, (path, *map(Path, sorted(external)))


def _load_external_data(graph: Any, folder: Path, budget: ImportBudget) -> set[str]:
    """Loads the external tensors, and gives their files.

    The library keeps to the folder. Its own search misses some tensors, which would then be sought elsewhere.
    """
    files = set[str]()
    for tensor in _parts(graph):
        if isinstance(tensor, onnx.TensorProto) and onnx.external_data_helper.uses_external_data(tensor):
            location = {each.key: each.value for each in tensor.external_data}.get("location", "")
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            # Any number of tensors may read the same bytes, so each file counts once.
            if (file := os.path.realpath(folder / location)) not in files:
                files.add(file)
                budget.grow(os.path.getsize(file))
            budget.spend(work=len(tensor.raw_data))
    return files


def _parts(*messages: Any) -> Iterator[Any]:
    """The messages and names at every depth. protobuf gives bytes for a name that it cannot decode."""
    for message in messages:
        yield message
        for field in message.DESCRIPTOR.fields:
            if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
                value = getattr(message, field.name)
                repeated = hasattr(value, "extend")
                if repeated or message.HasField(field.name):
                    items = value if repeated else [value]
                    yield from _parts(*items) if field.message_type else items

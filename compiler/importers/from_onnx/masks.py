"""Rewrites `x[mask] = values`, which exporters write with `NonZero`, so that no size depends on the mask's values."""

import copy
from typing import Any

import onnx


def nodes_with_masks(graph: Any) -> list[Any]:
    """The nodes, with each such `ScatterND` given the mask itself for indices, and the values before they were fitted.

    A file repeats or cuts the values to as many rows as the mask selects. A valid one can have no other count, so how
    it works that out does not matter.
    """
    if all(node.op_type != "NonZero" for node in graph.node):
        return list(graph.node)
    makers = {name: node for node in graph.node for name in node.output if node.domain in ("", "ai.onnx")}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    taken = {name for node in graph.node for name in (*node.input, *node.output)}

    def made_by(name: str, kind: str, least: int = 1) -> Any:
        node = makers.get(name)
        return node if node and node.op_type == kind and len(node.input) >= least else None

    def constant(name: str) -> Any:
        node = made_by(name, "Constant", 0)
        return node.attribute[0].t if node and node.attribute and node.attribute[0].HasField("t") else stored.get(name)

    def holds(name: str, number: int) -> bool:
        if (tensor := constant(name)) is None or tensor.data_type != onnx.TensorProto.INT64 or [*tensor.dims] != [1]:
            return False
        return [*tensor.int64_data] == [number] or tensor.raw_data == number.to_bytes(8, "little", signed=True)

    def unfitted(name: str) -> Any:
        if repeated := made_by(name, "Expand"):
            return repeated.input[0]
        flat = made_by(name, "Reshape", 2)
        if flat and holds(flat.input[1], -1) and (repeated := made_by(flat.input[0], "Expand", 2)):
            value, shape = repeated.input[:2]
            is_number = constant(value) is not None and set(constant(value).dims) <= {1}
            return value if is_number or made_by(shape, "ReduceSum") else name
        cut = made_by(name, "Slice", 4)
        return cut.input[0] if cut and len(cut.input) == 4 and all(holds(k, 0) for k in cut.input[1::2]) else name

    nodes: list[Any] = []
    for node in graph.node:
        rows = made_by(node.input[1], "Transpose") if node.op_type == "ScatterND" and len(node.input) == 3 else None
        search = rows and all([*each.ints] == [1, 0] for each in rows.attribute) and made_by(rows.input[0], "NonZero")
        if search and (mask := f"mask {len(nodes)}") not in taken:
            node = copy.copy(node)
            node.input[1:] = [mask, unfitted(node.input[2])]
            nodes.append(onnx.helper.make_node("Cast", search.input[:1], [mask], to=onnx.TensorProto.BOOL))
        nodes.append(node)
    return nodes

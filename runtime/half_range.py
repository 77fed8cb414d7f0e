"""Whether f16 can hold the weights that folding has made. A batch norm may scale them far out of its range."""

from collections.abc import Mapping

import numpy as np

from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.types import Array, DType
from cgraph.compiler.ops.cast import Cast
from cgraph.runtime.numpy_backend import fold_weights

_LEAST, _MOST = float(np.finfo(np.float16).smallest_normal), float(np.finfo(np.float16).max)


def f16_holds(graph: Graph, weights: Mapping[str, Array]) -> bool:
    """It goes by each tensor's largest element, since trained networks have many channels that are all but zero."""
    narrowed = [n.op.input for n in graph.constants() if isinstance(n.op, Cast) and n.op.dtype == DType.F16]
    folded = fold_weights(graph.part_for(narrowed), weights).values()
    peaks = (np.abs(each).max(initial=0, where=np.isfinite(each)) for each in folded)
    return not any(0 < peak < _LEAST or peak > _MOST for peak in peaks)

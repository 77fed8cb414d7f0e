"""Makes PyTorch order equal elements as the language does. It leaves that order open, so a program may differ in it."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
_ORDERINGS = _ATEN.sort.default, _ATEN.sort.stable, _ATEN.topk.default, _ATEN.kthvalue.default, _ATEN.median.dim


class StableOrder(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode under which the indices of `sort`, `topk`, `kthvalue` and `median` come from a stable sort."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if function not in _ORDERINGS or not args[0].ndim:
            return results
        given = dict(zip((each.name for each in function._schema.arguments), args)) | (kwargs or {})
        x, dim, (values, indices) = args[0], given.get("dim", -1), results
        descending = given.get("largest", True) if function == _ATEN.topk.default else given.get("descending", False)
        ordered = x.sort(dim=dim, descending=descending, stable=True)
        if function in (_ATEN.kthvalue.default, _ATEN.median.dim):
            place = ordered.indices.select(dim, given.get("k", (x.size(dim) + 1) // 2) - 1).view_as(indices)
            return values, indices.where(values.isnan(), place)
        return tuple(each.narrow(dim, 0, values.size(dim)).clone() for each in ordered)

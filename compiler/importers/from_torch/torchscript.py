"""Makes a TorchScript module one that `torch.export` can trace."""

from typing import Any

import torch

from cgraph.compiler.importers.refusals import failure


def unscripted(module: Any) -> Any:
    """The module as one that runs in Python."""
    if isinstance(module, torch.jit.ScriptModule):
        raise failure("`from_torch` cannot trace a TorchScript module", "import the module that it was made from")
    return module

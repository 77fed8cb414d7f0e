"""Imports a PyTorch module, by way of `torch.export`. Only this package imports `torch`.

Start at `translate`, in `module.py`. A trace can silently differ from a real call, and most files here prevent that.

1. `eager.py` runs the module itself, and `snapshots.py` undoes what it changes. `state.py` refuses a stateful one.
2. `tracing.py` exports it as ATen operators, with `aliases.py`, `assumptions.py`, `disguise.py` and `opaque.py` active.
3. `module.py` visits each node and calls its converter, from `converters/`. `sizes.py` translates the symbolic sizes.
4. `agreement.py` runs the written program, and compares its results with the module's.
"""

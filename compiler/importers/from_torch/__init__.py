"""Imports a PyTorch module, by way of `torch.export`. Only this package imports `torch`.

Start at `translate`, in `module.py`. A trace can silently differ from a real call, and most files here prevent that.

1. `eager.py` runs the module itself, and `snapshots.py` undoes what it changes. `state.py` refuses a stateful one.
2. `tracing/` exports it as ATen operators, once `torchscript/` has turned any script into Python. `opaque.py` swaps in
   stand-ins, and `places.py` notes which line made each node. A loop whose steps cannot be proved alike is traced
   again, as `plans.py` decides.
3. `walking.py` visits each node and calls its converter, from `converters/`. `sizes.py` translates the symbolic sizes,
   and `narrow.py` the integers of 8 and 16 bits.
4. `paths.py` looks among `samples.py` for sizes that lead another way, and `merging.py` joins the programs for them.
   `regions.py` proves where the result is right, so that a call need check only the rest.
5. `agreement.py` runs the written program, and compares its results with the module's.
"""

"""The CUDA back end: it turns a lowered program and a shape into launches, and runs them.

`backend` is the way in. `planner` picks an alternative for each kernel, as `heuristics` rank them, and `plans/` builds
it. The result is an `executable`, which a `call` runs in a `context`.

Only `device.libraries` may be imported before the CUDA libraries are known to load.
"""

"""Writes a trained model from another framework as a cgraph program with its weights.

The text is then compiled like any other program, so the one that users read is the one that runs. Start at `entry.py`.

1. `from_onnx/` or `from_torch/` walks the model's graph, and calls a converter for each node.
2. The converter adds the language's own operations to a `ProgramBuilder` (`builder.py`), which folds constants and
   arithmetic on shapes (`folding.py`). What both frameworks have is converted in `layers.py`, `maths.py` or `moves.py`.
   A choice is written by `branches.py`, and a loop by `stepping.py`.
3. `writing.py` prints what is left, as `layout.py` lays it out, and `checks.py` adds any condition on sizes that the
   text would not enforce.

A node that cannot be converted is a refusal, and one error lists them all (`refusals.py`).
"""

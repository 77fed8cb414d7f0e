"""The gradient of each operation. Importing a family of rules enters it in the table.

Where a function has no derivative, as `relu` at 0, the gradient is PyTorch's.
"""

from cgraph.compiler.gradients.rules import gathers, moves, pointwise, products, rows, scans, windows  # noqa: F401

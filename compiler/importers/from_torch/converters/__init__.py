"""The converters of ATen operators, a module for each family. Importing a module registers its converters.

To support another operator, add a function marked `@converts` to its family. `from_torch/node.py` says what it takes.
"""

"""The converters of ONNX operators, a module for each family. Importing a module registers its converters.

To support another operator, add a function marked `@converts` to its family, and list it in docs/onnx.md.
`from_onnx/node.py` says what the function takes.
"""

"""Imports an ONNX file. Only this package imports `onnx`.

Start at `translate`, in `model.py`. `reading.py` loads the file, and `functions.py` inlines its local functions. Then
`walking.py` visits each node and calls its converter, from `converters/`. The file is not trusted, so all of that work
is charged to an `ImportBudget`.
"""

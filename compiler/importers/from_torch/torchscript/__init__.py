"""Makes a TorchScript module one that can be traced.

`twins.py` gives it a twin in Python, whose methods `graphs.py` writes from its graphs, with calls from `operators.py`.
"""

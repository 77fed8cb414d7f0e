"""The language's operations. Each keeps its signature, shape rule, NumPy meaning and lowering together."""

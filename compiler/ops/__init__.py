"""The language's operations. Each keeps its signature, shape rule, NumPy meaning and lowering together.

A function marked `@operation` checks a call's arguments and emits IR; an `Op` dataclass is what it emits. A function
marked `@pointwise` defines both from one scalar formula. The docstring of either function is its line in the manual.
"""

"""The checker: evaluates a program's compile-time parts, and records its tensor operations as typed IR.

`program.check` is the entry point. `Evaluator` evaluates expressions, and `Checker` adds statements and calls to it.
"""

"""Exports a module as ATen operators. `exporting.py` runs `torch.export`, with all the others active.

aliases: makes a write in place reach all that it reaches in a call.
packing: stands in for packed sequences.
disguise, values, assertions: serve Python code that looks at sizes and values. `statements.py` reads its source.
assumptions: notes what the trace assumes about sizes.
loops: traces one step of a loop for all, over the `Steps` that `sequences.py` makes. `induction.py` proves that right,
    from what `variables.py`, `memory.py` and `bytecode.py` find, and `peeling.py` tidies the graph afterwards.
algebra: keeps the expressions for sizes short.
"""

"""Exports a module as ATen operators. `exporting.py` runs `torch.export`, with all the others active.

aliases: makes a write in place reach all that it reaches in a call.
packing: stands in for packed sequences.
disguise, values, assertions: serve Python code that looks at sizes and values. `statements.py` reads its source.
assumptions: notes what the trace assumes about sizes.
algebra: keeps the expressions for sizes short.
"""

"""How large a program may be. Each limit is far above real use, and `docs/language.md` lists them."""

SOURCE_CHARACTERS = 10_000_000
NUMBER_DIGITS = 400
SYNTAX_MISTAKES = 20
MISTAKES = 100
NESTING = 500
"""Of expressions, loops and blocks as they run."""

STEPS = 1_000_000
"""Expressions, calls and turns of loops, once everything is unrolled."""
LENGTH = 1 << 16
"""Of a list, a string or a range."""
LIST_DEPTH = 64
ITEMS = 10_000_000
"""Of all the lists and strings that are made, compared or given to calls."""

SIZE_CHARACTERS = 1 << 16
SIZE_DEPTH = 64
SIZE_COEFFICIENT_BITS = 1 << 12
SIZE_PRODUCTS = 1 << 16
"""The number of atoms in one symbolic size, times that in another that it is multiplied by."""

OPERATIONS = 200_000
RANK = 32
WEIGHT_BYTES = 128 << 30
MODEL_BYTES = 256 << 30
LAYERS = 1 << 10
PIECES = 1 << 12

"""How large a program may be. Each limit is far above real use, and `docs/language.md` lists them."""

SOURCE_CHARACTERS = 10_000_000
NUMBER_DIGITS = 400
SYNTAX_MISTAKES = 20
"""The most mistakes that the parser reports at once."""
MISTAKES = 100
"""The most mistakes that the checker reports at once."""
NESTING = 500
"""How deeply expressions, loops and blocks may nest as they run."""

STEPS = 1_000_000
"""The most expressions, calls and loop iterations in a program, once everything is unrolled."""
LENGTH = 1 << 16
"""The most items in one list, string or range."""
LIST_DEPTH = 64
ITEMS = 10_000_000
"""The most items in all the lists and strings that are made, compared or given to calls."""

SIZE_CHARACTERS = 1 << 16
"""The longest that a symbolic size may be in print."""
SIZE_DEPTH = 64
"""How deeply `//`, `minimum` and `maximum` may nest in a symbolic size."""
SIZE_COEFFICIENT_BITS = 1 << 12
SIZE_PRODUCTS = 1 << 16
"""The most pairs of atoms, one from each side, in a product of two symbolic sizes."""

OPERATIONS = 200_000
RANK = 32
WEIGHT_BYTES = 128 << 30
MODEL_BYTES = 256 << 30
LAYERS = 1 << 10
"""The most layers in one recurrent operation."""
PIECES = 1 << 12
"""The most results of one `chunk` or `split`."""

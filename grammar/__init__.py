"""From source text to a syntax tree, and the diagnostics that point back into it."""

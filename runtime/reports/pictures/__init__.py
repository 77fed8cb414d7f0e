"""Pictures of a compiled program: DOT, SVG, and a page to explore."""

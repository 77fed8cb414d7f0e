"""Rewrites from valid IR to valid IR. They never read a weight's values."""

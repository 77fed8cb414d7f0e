"""Framing and overlap-add."""

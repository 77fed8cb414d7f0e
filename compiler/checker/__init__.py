"""Evaluates a program's compile-time parts, and records its tensor operations as IR."""

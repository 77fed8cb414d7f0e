"""Runs a model's gradients: on arrays of any library, or inside PyTorch."""

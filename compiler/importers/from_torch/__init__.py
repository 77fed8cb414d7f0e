"""Reads PyTorch modules. Only this package imports `torch`."""

"""Reads ONNX. Only this package imports `onnx`."""

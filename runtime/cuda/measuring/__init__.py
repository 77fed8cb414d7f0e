"""Runs a model in order to measure it: tuning, profiling and tracing."""

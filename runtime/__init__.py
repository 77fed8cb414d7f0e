"""Models, their weights, and the back ends that run them.

compiling, model, stream, outputs, errors: the public API. Start at `compiling.compile` and `Model.__call__`.
options, settings, devices, backends, doctor: what a model was asked to run on, and how it gets there.
cpu, cuda: the two back ends, which have the same methods for running. Only `cuda` needs a GPU.
constants, records: the values that are computed at load, and what a back end tells the reports.
inputs, weights: check a call's arguments; read and write checkpoints.
reports, caches: explain, profile, compare and draw a model; keep plans and kernels between runs.
"""

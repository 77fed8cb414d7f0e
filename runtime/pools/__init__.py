"""Serves many live streams of one model, with one launch for all the rows of a push.

The modules, each of which builds on those before it:

slots: which streams are open, and where each stands.
signature: which inputs are pushed, where the rows lie, and the program for one row.
driver: what a pool asks of the program that it runs.
streams, steps: the drivers for a program along a dimension, and for one that passes its state in and out.
choices: the driver for a program whose streams each take their own way through its `cond`s.
launches: runs a driver's rounds, in a few sizes of launch.
pool: `Pool`, which users call.
"""

"""Makes programs from programs, for `Model.specialize`, `Model.batched` and `Model.with_lengths`.

Each derives a graph from the checker's. That is printed, and compiled like any other program.

specializing: fixes inputs and dimensions, and folds what follows.
batching: gives a program's inputs and outputs a new batch, and has `compiler.batching` do each node.
marking: gives each row a length of its own, by marking the program of one row and batching that.
writing: prints a graph as someone would write it by hand.
"""

"""Makes programs from programs, for `Model.specialize`, `Model.batched` and `Model.with_lengths`.

Each derives a graph from the checker's. That is printed, and compiled like any other program.

specializing: fixes inputs and dimensions, and folds what follows.
batches: a tensor that holds a value for each row of a new batch, and the moves between its layouts.
rules: how each operation is done on all the rows at once.
batching: walks the program, and picks a rule for each node.
marking: gives each row a length of its own, by marking the program of one row and batching that.
writing: prints a graph as someone would write it by hand.
"""

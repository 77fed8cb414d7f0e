"""Does the work of one row for many at once, as `jax.vmap` does. The rows may be those of a batch, or a cell's steps.

batches: a tensor that holds a value for each row, and the moves between its layouts.
rules: how each operation is done on all the rows at once.
batcher: picks the rule for each node.
"""

"""Turns the graph of one stream's push into that of a push by many streams, each at its own position.

In a push graph the counts of frames are sizes, and so the same for every row. Here each becomes a number that a row
has for itself. Its tensors are padded to the most that any row can have, with the real frames first. The graph of that
one row is then batched, so no row can see another.

The modules, each of which builds on those before it:

positions: the counts of every push that a stream can make, as tables by position.
padding: the push graph of one row, at fixed sizes, with its counts as tensors.
pool_graph: the entry point, which batches that, or else one step of a model that passes its state in and out.
"""

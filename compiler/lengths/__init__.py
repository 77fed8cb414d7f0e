"""Turns a program on rows of their own lengths into one on padded tensors.

A row is one sample of a batch, and each must come out as it would if it were run alone. `with_lengths` marks an axis,
whose size becomes ragged: a symbol that has its own value in each row, and a padded size that none exceeds. The
ordinary shape rules then give each row's own sizes. A row that is too short for some layer comes out empty.

The rewrite, in which each module builds on those before it:

marks: where a tensor's batch and ragged axes lie.
rows: emits the masks and gathers that treat each row by its own sizes.
rules: how each operation that works along a ragged axis is done on padded tensors.
norms: breaks a norm over a ragged axis into operations that have rules.
checks: what each call must verify about its lengths.
derive: walks the program, and picks a rule for each node.
entry: the entry point, which leaves a program without lengths as it is.

The analysis that refuses leaks, by which padding would change a row through a tensor that has no mark:

tracks: how far padding gets along one unmarked axis.
formulas: reads the arithmetic by which a program computes its lengths.
leaks: follows every track through the program.
"""

"""Reverse-mode differentiation on the IR. A gradient is a graph of the language's ordinary operations.

A value's cotangent is the gradient of the loss with respect to it. Each module builds on those before it:

terms: tensors with operators, in which the rules are written.
pullback: the table of rules, and the walk that applies them from the outputs to the inputs.
rules/: the rule of each operation.
training: dropout, and batch norms that take their own statistics.
saving: chooses what the forward pass keeps for the backward pass.
derivative: readies a whole program, and makes the one graph that gives its gradients.
two_passes: splits that into a forward and a backward pass.
"""

"""A convolution on the tensor cores, for the shapes and tails that cuDNN runs badly."""

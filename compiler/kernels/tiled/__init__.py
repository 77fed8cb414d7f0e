"""A convolution on the tensor cores, for the shapes and epilogues that cuDNN runs badly."""

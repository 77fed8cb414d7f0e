"""Turns a program on rows of their own lengths into one on padded tensors."""

"""Turns a program on whole sequences into one step of a stream."""

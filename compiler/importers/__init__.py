"""Writes a trained model from another framework as a program with its weights."""

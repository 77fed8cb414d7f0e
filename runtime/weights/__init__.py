"""Reads checkpoints, and reads and writes saved models."""

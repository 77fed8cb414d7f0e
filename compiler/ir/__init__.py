"""The typed graph that every later stage reads."""

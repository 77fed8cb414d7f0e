"""The `cgraph` command."""

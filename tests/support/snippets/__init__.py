"""Snippets of PyTorch for the test of parity between the importers. A module adds its own by being here."""

"""The card and its libraries. Only `libraries` may be imported before they are known to load."""

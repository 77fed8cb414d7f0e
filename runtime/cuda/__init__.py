"""The CUDA back end. Only `libraries` may be imported before the libraries are known to load."""

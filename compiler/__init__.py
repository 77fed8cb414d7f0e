"""From a syntax tree to kernels, described as plain data. Nothing here imports a GPU library."""

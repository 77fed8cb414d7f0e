"""The tiled kernel: an implicit GEMM for the convolutions that cuDNN runs badly. Start at `tiled.cuh`."""

"""From optimised IR to kernels: layouts, fusion, cuDNN operation graphs and CUDA source."""

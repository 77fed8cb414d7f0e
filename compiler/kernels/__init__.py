"""What lowering yields, as plain data: cuDNN operation graphs, CUDA source, and the views that they work on."""

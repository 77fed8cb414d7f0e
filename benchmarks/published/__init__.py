"""Published models, as PyTorch modules and ONNX files, and the trials that compare them with their own runtimes."""

"""The parts of `real_models.py`: what a trial is, and how one is made from a PyTorch module or from an ONNX file."""

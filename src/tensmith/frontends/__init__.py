"""Ways to get a graph: from ONNX, from PyTorch and from the zoo."""

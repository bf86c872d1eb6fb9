"""What runs a backbone: torch, or ONNX Runtime on a converted copy of it."""

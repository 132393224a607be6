"""ONNX to standard ONNX passes. Each returns what it changed, or why it declined."""

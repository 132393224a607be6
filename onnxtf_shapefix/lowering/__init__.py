"""Build the TensorFlow graph: onnx2tf's handlers, and our variants where those guess the layout."""

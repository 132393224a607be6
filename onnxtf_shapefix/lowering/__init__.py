"""Build the TensorFlow graph: onnx2tf's handlers, and our lowerings where those guess the layout."""

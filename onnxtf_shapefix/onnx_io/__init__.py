"""Read, check and save ONNX. Large weights stay in their files, memory-mapped."""

"""onnxruntime, with corrections where the pinned release is wrong or lacks an operator."""

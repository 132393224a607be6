"""Decisions that need onnxruntime before anything is written."""

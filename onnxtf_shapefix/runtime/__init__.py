"""Run a model in a child process: the worker, the interface of a runner, and onnxruntime as the oracle."""

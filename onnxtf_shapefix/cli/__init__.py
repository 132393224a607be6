"""The command line."""

import os

# Before numpy loads. Its matmuls here are small, and OpenBLAS's threads spin between them, on the runtimes' cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

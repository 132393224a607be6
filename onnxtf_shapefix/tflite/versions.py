"""The oldest runtime that can run a file. TensorFlow's converter states it, but does not see what is added later."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .graph import OPERATOR_NAMES

RUNTIME_VERSION_KEY = b"min_runtime_version"
OFFSET_BUFFERS = "2.14.0"
# No operator's version stands for scales in blocks. This is the first release that the tests run such a file on.
_BLOCKWISE_SCALES = "2.21.0"
# From TensorFlow's runtime_version.cc: the operators that are added here and are younger than 1.15.
_FIRST_RELEASE = {
    ("BATCH_MATMUL", 1): "2.3.0",
    ("CONV_2D", 5): "2.4.0",
    ("DYNAMIC_UPDATE_SLICE", 1): "2.9.0",
    ("EMBEDDING_LOOKUP", 4): "2.18.0",
    ("FULLY_CONNECTED", 6): "2.1.0",
    ("FULLY_CONNECTED", 12): "2.17.0",
    ("STABLEHLO_COMPOSITE", 1): "2.17.0",
}
_OLDEST = "1.15.0"


def least_runtime(model: Any, also: Iterable[str]) -> str:
    needed = {_OLDEST, *filter(None, also)}
    for graph in model.subgraphs:
        for operator in graph.operators:
            version = model.operatorCodes[operator.opcodeIndex].version
            needed.add(_FIRST_RELEASE.get((OPERATOR_NAMES[operator.kind], version), _OLDEST))
        if any(tensor.quantization and tensor.quantization.details for tensor in graph.tensors):
            needed.add(_BLOCKWISE_SCALES)
    return max(needed, key=lambda version: [int(part) for part in version.split(".") if part.isdigit()])

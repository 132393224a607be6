"""How a .tflite file stores its weights."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...ir.weights import map_file


def has_quantised_tensors(path: Path) -> bool:
    tensors = _tensors(schema.Model.GetRootAs(map_file(path), 0))
    parameters = filter(None, (tensor.Quantization() for tensor in tensors))
    return any(entry.ScaleLength() or entry.DetailsType() for entry in parameters)


def _tensors(model: Any) -> Iterator[Any]:
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        yield from map(graph.Tensors, range(graph.TensorsLength()))


def halved_weights(path: Path) -> Iterator[np.ndarray]:
    content = map_file(path)
    model = schema.Model.GetRootAs(content, 0)
    for tensor in _tensors(model):
        if tensor.Type() == schema.TensorType.FLOAT16:
            buffer = model.Buffers(tensor.Buffer())
            if buffer.Offset() > 1:
                yield np.frombuffer(content, np.float16, buffer.Size() // 2, buffer.Offset())
            elif buffer.DataLength():
                yield buffer.DataAsNumpy().view(np.float16)

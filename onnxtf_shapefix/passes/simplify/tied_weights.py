"""Store equal weights once, also where one is the other transposed.

before   Gather(w, ids), MatMul(h, copy of w.T)
after    Gather(w, ids), MatMul(h, Transpose(w))
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import Analysis
from ...ir.builder import Builder
from ...ir.limits import WEIGHT_BYTES
from ...ir.model import all_constants
from ...ir.rewrite import redirect
from ...ir.weights import release_pages
from ...results import Change

_BLOCK = 256  # rows that are compared at a time


def share_weights(analysis: Analysis) -> list[Change]:
    model = analysis.model
    builder, changes = Builder(model, "tied"), []
    replacements: dict[str, gs.Tensor] = {}
    kept: dict[Hashable, list[gs.Constant]] = {}
    for constant in all_constants(model.graph):
        values = constant.values
        if values.nbytes < WEIGHT_BYTES or values.dtype.kind not in "fiub":
            continue
        # The diagonal is the same in a transposed copy, and cheap to read.
        sample = values.diagonal()[:16] if values.ndim == 2 else values.reshape(-1)[:: values.size // 16]
        alike = kept.setdefault((values.dtype, tuple(sorted(values.shape)), sample.tobytes()), [])
        if first := next((t for t in alike if _same_bits(t.values, values)), None):
            replacements[constant.name] = first
        elif first := next((t for t in alike if values.ndim == 2 and _same_bits(t.values, values.T)), None):
            replacements[constant.name] = builder.op("Transpose", first, perm=[1, 0])
        else:
            alike.append(constant)
            continue
        changes.append(Change("tied weights", constant.name, f"is stored once, as {first.name}"))
    redirect(model, replacements)
    model.graph.nodes = builder.nodes + list(model.graph.nodes)
    release_pages()
    return changes


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    blocks = (slice(start, start + _BLOCK) for start in range(0, len(a), _BLOCK))
    return a.shape == b.shape and all(np.array_equal(a[rows].view(bits), b[rows].view(bits)) for rows in blocks)

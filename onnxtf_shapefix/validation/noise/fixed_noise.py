"""Replace each random operator by a fixed draw, so that two runtimes can be compared.

    before   noise = RandomNormalLike(x)
    after    noise = Reshape(Gather(table, Range(Size(x)) % len(table)), Shape(x))

Each node has a table of its own, seeded by its name.
"""

from __future__ import annotations

import zlib

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.analysis import analyse
from ...ir.builder import Builder
from ...ir.model import Model, all_nodes, detach, onnx_type
from ...ir.operators import Trait, has
from ...ir.rewrite import rewrite_nodes
from ..reference.instruments import PREFIX, table_lookup

_TABLE_SIZE = 65537
_FLOAT = onnx_type(np.float32)


def is_random(model: Model) -> bool:
    return any(has(node, Trait.RANDOM) for node in all_nodes(model.graph))


def fix_noise(model: Model) -> None:
    if not is_random(model):
        return
    types = _operand_types(model)

    def rewrite(builder: Builder, node: gs.Node) -> None:
        if not has(node, Trait.RANDOM):
            return
        result, values = node.outputs[0], _fixed_draw(builder, node)
        dtype = onnx_type(np.int32) if node.op == "Multinomial" else types.get(node.name, _FLOAT)
        detach(node)
        builder.op("Cast", values, out=result, to=node.attrs.get("dtype", dtype))

    rewrite_nodes(model, rewrite, PREFIX)


def correct_bernoulli(model: Model) -> None:
    """For a copy that keeps its noise: onnxruntime gives 1 with probability 1 - p, where the standard says p."""

    def rewrite(builder: Builder, node: gs.Node) -> None:
        if node.op != "Bernoulli":
            return
        result, chance = node.outputs[0], builder.op("Cast", node.inputs[0], to=_FLOAT)
        dtype = node.attrs.get("dtype", types[node.name])
        detach(node)
        builder.op("Cast", builder.op("Less", builder.op("RandomUniformLike", chance), chance), out=result, to=dtype)

    types = _operand_types(model)
    rewrite_nodes(model, rewrite, PREFIX)


def _operand_types(model: Model) -> dict[str, int]:
    analysis = analyse(model)
    sources = {node.name: node.inputs[0] for node in all_nodes(model.graph) if has(node, Trait.RANDOM) and node.inputs}
    dtypes = {name: analysis.info(tensor).dtype for name, tensor in sources.items()}
    return {name: _FLOAT if dtype is None else onnx_type(dtype) for name, dtype in dtypes.items()}


def _fixed_draw(builder: Builder, node: gs.Node) -> gs.Tensor:
    op, attrs = builder.op, node.attrs
    random = np.random.default_rng(zlib.crc32(node.name.encode(errors="replace")))

    def drawn(table: np.ndarray, shape: gs.Tensor) -> gs.Tensor:
        return table_lookup(builder, table.astype(np.float32), shape)

    shape = op("Shape", node.inputs[0]) if node.inputs else builder.tensor(attrs["shape"])
    if node.op in ("RandomNormal", "RandomNormalLike"):
        return drawn(random.normal(attrs.get("mean", 0), attrs.get("scale", 1), _TABLE_SIZE), shape)
    if node.op in ("RandomUniform", "RandomUniformLike"):
        return drawn(random.uniform(attrs.get("low", 0), attrs.get("high", 1), _TABLE_SIZE), shape)
    given = op("Cast", node.inputs[0], to=_FLOAT)
    if node.op == "Bernoulli":
        return op("Less", drawn(random.random(_TABLE_SIZE), shape), given)
    # Multinomial: the class with the largest sum of its log-probability and Gumbel noise.
    batch, classes = (op("Gather", shape, [axis]) for axis in (0, 1))
    noise = drawn(random.gumbel(size=_TABLE_SIZE), op("Concat", batch, [attrs.get("sample_size", 1)], classes, axis=0))
    return op("ArgMax", op("Add", op("Unsqueeze", given, [1]), noise), axis=2, keepdims=0)

"""Adaptive pooling is exported as a fixed kernel that tiles the traced length.

x[seq] -> MaxPool(kernel 12), traced at 12       becomes   ReduceMax over the axis, or stays
x[seq] -> AveragePool(kernel 3, stride 3)        becomes   MatMul(x, weights[seq, 4]), or stays
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes.context import NodeContext
from ...analysis.shapes.expr import Dim
from ...analysis.shapes.rules.windows import Window, sliding_windows
from .choices import Choices
from .counts import is_half
from .equations import Equations, Origin
from .graph_edits import Site

POOLS = {"AveragePool": "ReduceMean", "MaxPool": "ReduceMax", "LpPool": None}


@dataclass
class Pool:
    """One axis of a pooling or a convolution, whose kernel may have been computed from the length."""

    context: NodeContext
    axis: int
    window: Window
    outputs: Dim  # an unknown, if the kernel tiles the axis
    parts: int  # into how many it tiles the axis, or 0
    is_adaptive: bool = False

    @property
    def length(self) -> Dim:
        return self.context.shape()[self.axis]


def lift_pools(context: NodeContext, equations: Equations) -> list[Pool]:
    pools = []
    for axis, window in enumerate(sliding_windows(context), 2):
        length = context.shape()[axis]
        size, parts, outputs = equations.value(length) or 0, 0, window.outputs
        is_bare = window.before == window.after == 0 and window.dilation == 1
        tiles = window.kernel == size or (window.kernel == window.stride and size % window.kernel == 0)
        if context.node.op in POOLS and is_bare and tiles and window.kernel > 1 and equations.may_follow(length):
            parts = size // window.kernel
            outputs = equations.literal(parts, Origin.BOUND) if parts > 1 else 1
        pools.append(Pool(context, axis, window, outputs, parts))
    return pools


def read_pool(pool: Pool, equations: Equations, choices: Choices) -> None:
    node, window, length = pool.context.node, pool.window, equations.resolve(pool.length)
    size = equations.value(length) or 0
    frozen = f"a kernel of {window.kernel} and a stride of {window.stride} on an axis of {length}"
    # A skip connection around the pooling, as in a U-Net, proves that its result grows with the length.
    if equations.follows_frozen(length) and not equations.follows_frozen(pool.outputs if pool.parts else 0):
        readings = {"they are fixed": False}
        if pool.parts and POOLS[node.op] and not any(indices.outputs for indices in node.outputs[1:]):
            readings["it pools the whole axis" if pool.parts == 1 else f"it pools into {pool.parts} parts"] = True
        is_large = any(n > 3 and (abs(n - size) <= 1 or is_half(size, n)) for n in (window.kernel, window.stride))
        if pool.parts or (is_large and node.op in POOLS) or window.kernel == size > 3:
            pool.is_adaptive = choices.ask(node, frozen, readings)
        elif node.op in POOLS and window.kernel > 1:
            choices.ask(node, frozen, readings, "size")
    equations.equate(pool.outputs, pool.parts if pool.is_adaptive else window.outputs)


def pool_adaptively(site: Site, pool: Pool, length: Dim) -> None:
    """The axis is pooled just before the node, which keeps its other axes."""
    node, rank = site.node, len(pool.context.shape())
    if pool.parts > 1:
        node.inputs[0] = _pool_parts(site, pool, length, rank)
    else:
        node.inputs[0] = _reduce(site, str(POOLS[node.op]), node.inputs[0], pool.axis, keep=True)
    for name in ("kernel_shape", "strides"):
        sizes = node.attrs.get(name) or [1] * (rank - 2)
        node.attrs[name] = [1 if axis == pool.axis else size for axis, size in enumerate(sizes, 2)]
    site.record(f"a kernel of {pool.window.kernel}", f"adaptive pooling of {length} into {pool.parts}")
    if set(node.attrs["kernel_shape"]) == set(node.attrs["strides"]) == {1} and not any(node.attrs.get("pads", ())):
        node.op, node.attrs, node.outputs = "Identity", {}, node.outputs[:1]


def _reduce(site: Site, op: str, tensor: gs.Tensor, axis: int, keep: bool) -> gs.Tensor:
    if site.model.opset >= 18:
        return site.op(op, tensor, [axis], keepdims=int(keep))
    return site.op(op, tensor, axes=[axis], keepdims=int(keep))


def _pool_parts(site: Site, pool: Pool, length: Dim, rank: int) -> gs.Tensor:
    """As in PyTorch, part p of n covers floor(p * length / n) up to ceil((p + 1) * length / n)."""
    dtype, count = pool.context.info().dtype, pool.parts
    scaled = site.op("Mul", site.positions(length, 0, 2), count)
    starts, ends = (site.op("Mul", np.arange(count) + offset, site.size(length)) for offset in (0, 1))
    inside = site.op("And", site.op("Greater", site.op("Add", scaled, count), starts), site.op("Less", scaled, ends))
    order = [*(axis for axis in range(rank) if axis != pool.axis), pool.axis]
    data = site.op("Transpose", site.node.inputs[0], perm=order)
    if site.node.op == "AveragePool":
        members = site.cast(inside, bool, dtype)
        pooled = site.op("Div", site.op("MatMul", data, members), site.op("ReduceSum", members, [0], keepdims=0))
    else:
        spread = site.op("Unsqueeze", data, [rank])
        lowest = _reduce(site, "ReduceMin", spread, rank - 1, keep=True)
        pooled = _reduce(site, "ReduceMax", site.op("Where", inside, spread, lowest), rank - 1, keep=False)
    return site.op("Transpose", pooled, perm=np.argsort(order).tolist())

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
from .ambiguities import Assumed, Resolver
from .counts import is_half
from .equations import Equations, Origin
from .graph_edits import NodeRewriter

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


def symbolic_pools(context: NodeContext, equations: Equations) -> list[Pool]:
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


def resolve_pool(pool: Pool, equations: Equations, resolver: Resolver) -> None:
    node, window, length = pool.context.node, pool.window, equations.resolve(pool.length)
    size = equations.value(length) or 0
    frozen = f"a kernel of {window.kernel} and a stride of {window.stride} on an axis of {length}"
    # A skip connection around the pooling, as in a U-Net, proves that its result grows with the length.
    if equations.follows_frozen(length) and not equations.follows_frozen(pool.outputs if pool.parts else 0):
        candidates = {"they are fixed": False}
        if pool.parts and POOLS[node.op] and not any(indices.outputs for indices in node.outputs[1:]):
            candidates["it pools the whole axis" if pool.parts == 1 else f"it pools into {pool.parts} parts"] = True
        is_large = any(n > 3 and (abs(n - size) <= 1 or is_half(size, n)) for n in (window.kernel, window.stride))
        if pool.parts or (is_large and node.op in POOLS) or window.kernel == size > 3:
            pool.is_adaptive = resolver.choose(node, frozen, candidates)
        elif node.op in POOLS and window.kernel > 1:
            resolver.choose(node, frozen, candidates, Assumed.SIZE)
    equations.equate(pool.outputs, pool.parts if pool.is_adaptive else window.outputs)


def pool_adaptively(rewriter: NodeRewriter, pool: Pool, length: Dim) -> None:
    """The axis is pooled just before the node, which keeps its other axes."""
    node, rank = rewriter.node, len(pool.context.shape())
    if pool.parts > 1:
        node.inputs[0] = _pool_parts(rewriter, pool, length, rank)
    else:
        node.inputs[0] = rewriter.reduce(str(POOLS[node.op]), node.inputs[0], [pool.axis]).tensor
    for name in ("kernel_shape", "strides"):
        sizes = node.attrs.get(name) or [1] * (rank - 2)
        node.attrs[name] = [1 if axis == pool.axis else size for axis, size in enumerate(sizes, 2)]
    rewriter.record(f"a kernel of {pool.window.kernel}", f"adaptive pooling of {length} into {pool.parts}")
    if set(node.attrs["kernel_shape"]) == set(node.attrs["strides"]) == {1} and not any(node.attrs.get("pads", ())):
        node.op, node.attrs, node.outputs = "Identity", {}, node.outputs[:1]


def _pool_parts(rewriter: NodeRewriter, pool: Pool, length: Dim, rank: int) -> gs.Tensor:
    """As in PyTorch, part p of n covers floor(p * length / n) up to ceil((p + 1) * length / n)."""
    dtype, count = pool.context.info().dtype, pool.parts
    scaled = rewriter.op("Mul", rewriter.indices(length, 0, 2), count)
    starts, ends = (rewriter.op("Mul", np.arange(count) + offset, rewriter.dim(length)) for offset in (0, 1))
    inside = rewriter.op(
        "And", rewriter.op("Greater", rewriter.op("Add", scaled, count), starts), rewriter.op("Less", scaled, ends)
    )
    order = [*(axis for axis in range(rank) if axis != pool.axis), pool.axis]
    data = rewriter.op("Transpose", rewriter.node.inputs[0], perm=order)
    pooled: gs.Tensor
    if rewriter.node.op == "AveragePool":
        members = rewriter.convert(inside, bool, dtype)
        pooled = rewriter.op(
            "Div", rewriter.op("MatMul", data, members), rewriter.op("ReduceSum", members, [0], keepdims=0)
        )
    else:
        spread = rewriter.op("Unsqueeze", data, [rank])
        lowest = rewriter.reduce("ReduceMin", spread, [rank - 1])
        pooled = rewriter.reduce(
            "ReduceMax", rewriter.op("Where", inside, spread, lowest), [rank - 1], keep=False
        ).tensor
    return rewriter.op("Transpose", pooled, perm=np.argsort(order).tolist())

"""Operators that move, pick and place elements, and what follows a selection that may be empty."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto as Type

from .arithmetic import cube, each, flag, i, other_flag, x
from .expressions import Family, Input, op
from .layers import weights
from .values import between, integers, lengths_up_to, positions_in, reals, truths

ids, columns = Input("ids", "k", positions_in("n"), "int64"), Input("columns", "n k", positions_in("m"), "int64")
updates, new_rows = Input("updates", "n k", reals), Input("new_rows", "k m", reals)
counts, lengths = Input("counts", "n k", integers, "int64"), Input("lengths", "n", lengths_up_to("m"), "int64")
start, end = (Input(name, "1", between(-6, 6), "int64") for name in ("start", "end"))
amounts = Input("amounts", "4", between(0, 2), "int64")
keep, features = Input("keep", "n", truths, "bool"), Input("features", "n 8", reals)
matrix, batches = Input("matrix", "8 6", reals), Input("batches", "n 4 8", reals)
SIZES = [
    {"n": 4, "m": 5, "k": 9}, {"n": 1, "m": 1, "k": 1}, {"n": 3, "m": 2, "k": 0}, {"n": 0, "m": 3, "k": 0},
    {"n": 2, "m": 0, "k": 0}, {"n": 2, "m": 7, "k": 3},
]  # fmt: skip
rows = op.Unsqueeze(ids, [1])
picked, picked_batches = op.Compress(features, keep, axis=0), op.Compress(batches, keep, axis=0)
picked_images = op.Unsqueeze(picked_batches, [1])
REDUCTIONS = ("none", "add", "mul", "min", "max")


def body(text: str) -> onnx.GraphProto:
    return onnx.parser.parse_graph(text)


GATHERS = [
    *(op.Gather(data, ids) for data in (x, i, flag, cube)),
    op.Gather(cube, columns, axis=2),
    *(op.GatherElements(data, columns, axis=1) for data in (x, i, flag)),
    op.GatherND(x, rows),
    op.GatherND(x, op.Unsqueeze(columns, [2]), batch_dims=1),
    *(op.NonZero(data) for data in (x, flag, i, cube)),
    op.Compress(x, other_flag, axis=1),
    op.Compress(i, other_flag),
    op.ReverseSequence(x, op.Max(lengths, 1), batch_axis=0, time_axis=1),
    *(case for order in (0, 1) for case in op.Unique(ids, sorted=order).each_of(4)),
    op.Unique(x),
]
SCATTERS = [
    *(op.ScatterElements(x, columns, updates, axis=1, reduction=kind) for kind in REDUCTIONS),
    *(op.ScatterND(x, rows, new_rows, reduction=kind) for kind in REDUCTIONS),
    *(op.ScatterElements(i, columns, counts, axis=1, reduction=kind) for kind in ("none", "add")),
    op.ScatterElements(flag, columns, op.Greater(updates, 0.0), axis=1),
    op.ScatterND(x, [[0], [-1], [0]], op.Neg(op.Gather(x, [-1, 0, -1]))),
]
LAYOUT = [
    *(op.Slice(data, start, end, [1], [step]) for data in (x, i, flag) for step in (1, 2, -1)),
    op.Slice(cube, [-1], [-(2**63)], [2], [-2]),
    op.Slice(cube, [2, 1], [2**63 - 1, -1], [0, 2]),
    *(op.Pad(x, amounts, mode=mode) for mode in ("constant", "edge")),
    op.Pad(cube, [0, 2, 0, 0, 1, 0], mode="wrap"),
    op.Pad(cube, [0, 2, 0, 0, 1, 0], mode="reflect"),
    op.Pad(cube, [0, -1, 1, 1, 0, 2], -np.inf),
    op.Pad(x, [1, 0, 0, 2]),
    op.Pad(i, [1, 0, 0, 2], 7),
    op.Pad(flag, [1, 0, 0, 2]),
    *(op.Tile(data, op.Slice(amounts, [0], [2])) for data in (x, flag)),
    *(op.Expand(data, [2, 1, 1]) for data in (x, i, flag)),
    *(op.Concat(data, op.Slice(data, start, end, [1]), axis=1) for data in (x, i, flag)),
    *op.Split(cube, [1, 0, 2], axis=1).each_of(3),
    *op.Split(cube, axis=1, num_outputs=2).each_of(2),
    *(op.Transpose(data) for data in (cube, i, flag)),
    *(op.Flatten(cube, axis=axis) for axis in (0, 1, 3)),
    op.Reshape(cube, [-1, 3]),
    op.Squeeze(op.Unsqueeze(x, [0, -1]), [0]),
    op.Trilu(x, op.Squeeze(start)),
    op.Trilu(i, upper=0),
    op.EyeLike(x, k=1),
    *each("Shape Size", cube),
    op.ConstantOfShape(amounts),
    op.Range(op.Squeeze(start), op.Squeeze(end), -2),
    op.Range(0.0, op.Cast(op.Squeeze(end), to=Type.FLOAT), 0.3),
    op.CenterCropPad(cube, [3, 4], axes=[0, 2]),
]
AFTER_SELECTION = [
    op.MatMul(picked, matrix),
    op.MatMul(picked, weights(8, 6)),
    op.MatMul(picked, weights(8, 600)),
    op.MatMul(picked, op.Transpose(picked)),
    op.MatMul(op.Transpose(picked), picked),
    op.MatMul(weights(3, 8), op.Transpose(picked)),
    op.MatMul(picked, weights(8)),
    op.MatMul(picked_batches, matrix),
    op.MatMul(picked_batches, op.Transpose(picked_batches, perm=[0, 2, 1])),
    op.Gemm(picked, weights(6, 8), weights(6), transB=1),
    op.Gemm(picked, matrix),
    op.Einsum(picked, batches, equation="ad,bcd->abc"),
    *each("Sigmoid Gelu Softmax LogSoftmax Transpose Flatten LpNormalization", picked),
    op.Softmax(picked, axis=0),
    op.Add(picked, weights(8)),
    op.Concat(picked, picked, axis=1),
    *op.Split(picked, axis=1, num_outputs=2).each_of(2),
    op.Slice(picked, [1], [3], [1]),
    op.Pad(picked, [0, 1, 0, 1]),
    *(case for axis in (0, 1) for case in each("ReduceSum ReduceMax", picked, [axis])),
    op.ReduceMean(picked, [1]),
    op.ArgMax(picked, axis=1),
    op.TopK(picked, op.Shape(picked, end=1), axis=0).each_of(2)[1],
    op.CumSum(picked, 0),
    op.LayerNormalization(picked, weights(8)),
    op.Conv(picked_images, weights(2, 1, 3, 3), pads=[1, 1, 1, 1]),
    op.Conv(picked_batches, weights(4, 1, 3), group=4),
    op.ConvTranspose(picked_images, weights(1, 2, 2, 2), strides=[2, 2]),
    *each("MaxPool AveragePool", picked_images, kernel_shape=[2, 2]),
    op.GlobalAveragePool(picked_images),
    op.Resize(picked_images, None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
]
CONTROL_FLOW = [
    op.If(
        op.Greater(op.ReduceSum(x, keepdims=0), 0.0),
        then_branch=body("a () => (float[?, ?] p) { p = Neg(x) }"),
        else_branch=body("b () => (float[?, ?] q) { q = Concat<axis=0>(x, x) }"),
    ),
    op.Loop(
        op.Squeeze(end), np.array(True), x,
        body=body("b (int64 t, bool c, float[n, m] s) => (bool d, float[n, m] u) { d = Identity(c) u = Add(s, s) }"),
    ),
    *op.Scan(
        op.ReduceSum(x, [0], keepdims=0), x, num_scan_inputs=1,
        body=body("b (float[m] s, float[m] r) => (float[m] u, float[m] v) { u = Add(s, r) v = Neg(u) }"),
    ).each_of(2),
    op.SequenceAt(op.SequenceErase(op.SequenceInsert(op.SequenceConstruct(x, x), op.Neg(x), 0), 1), 0),
    op.ConcatFromSequence(op.SplitToSequence(cube, axis=1), axis=0),
    op.ConcatFromSequence(op.SplitToSequence(cube, axis=-2, keepdims=0), axis=-1, new_axis=1),
    op.SequenceLength(op.SequenceInsert(op.SequenceEmpty(), x)),
]  # fmt: skip

FAMILIES = [
    Family("gathers", GATHERS, SIZES, ("plain", "ties", "large", "huge")),
    Family("scatters", SCATTERS, [sizes for sizes in SIZES if sizes["m"]], ("plain", "ties", "masked")),
    Family("layout", LAYOUT, SIZES, ("plain", "masked", "large", "huge")),
    Family("after a selection", AFTER_SELECTION, [{"n": 5}, {"n": 1}], ("ties", "plain", "ties", "large"), sums=True),
    Family("control flow", CONTROL_FLOW, SIZES[:2] + SIZES[-1:], sums=True),
]

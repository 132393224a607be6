"""Weights in blocks of 2, 4 or 8 bits. They become a blocked DequantizeLinear on the same bytes of the file.

before   MatMulNBits(x, bytes, scales)         GatherBlockQuantized(Reshape(bytes), ids, scales)
after    w = DequantizeLinear(integers, scales)   MatMul(x, Transpose(w))   Gather(w, ids)
"""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ...ir.builder import Value
from ...ir.model import bit_width, numpy_type, producer
from ...ir.weights import as_nibbles, reshaped
from .code_books import look_up
from .expansion import Expansion, RefusedError, expands, refuse_any

UINT4 = numpy_type(onnx.TensorProto.UINT4)
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
# Quantiles of the normal distribution, from the QLoRA paper (arXiv 2305.14314, appendix E).
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
_CODE_BOOKS = [[*_FP4, *(-number for number in _FP4)], _NF4]  # by quant_type


def stored(e: Expansion, weight: Value, role: str) -> gs.Constant:
    """Return the constant that holds a weight's bytes. It may have another shape than the weight."""
    tensor = weight.tensor
    while node := producer(tensor, "Reshape", "Identity"):
        tensor = node.inputs[0]
    if isinstance(tensor, gs.Constant):
        return tensor
    if (values := e.analysis.info(tensor).constant) is None:
        raise RefusedError(f"with {role} that are not constant")
    return e.once(("stored", tensor.name), lambda: e.model.constant(values, name=f"{tensor.name}/values"))


def shaped(e: Expansion, tensor: Value, role: str, shape: tuple[int, ...]) -> gs.Constant:
    """Return a weight as a constant of this shape."""
    source = stored(e, tensor, role)
    e.require(source.values.size == math.prod(shape), f"its {role} do not fit its sizes")
    if source.values.shape == shape:
        return source
    return e.once((source.name, shape), lambda: reshaped(source, _name(e, source), shape))


def _name(e: Expansion, source: gs.Constant) -> str:
    return e.model.tensor_names.claim(f"{source.name}/integers")


def _integers(e: Expansion, tensor: Value, role: str, bits: int, shape: tuple[int, ...]) -> gs.Constant:
    """Read integers that are packed along the last axis, low bits first. Each row may end in unused ones."""
    source = stored(e, tensor, role)
    rows = math.prod(shape[:-1])
    if bits not in (2, 3, 4, 8):
        raise RefusedError(f"with {bits} bits")
    if not source.values.size:
        raise RefusedError(f"with empty {role}")
    row_bytes, rest = divmod(source.values.size, max(rows, 1))
    fits = source.values.dtype == np.uint8 and not rest and row_bytes * 8 >= shape[-1] * bits
    e.require(fits, f"its {role} do not fit its sizes")

    def make() -> gs.Constant:
        if bits >= 4 and row_bytes * 8 == shape[-1] * bits:
            return (as_nibbles if bits == 4 else reshaped)(source, _name(e, source), shape)
        stream = np.unpackbits(source.values.reshape(rows, row_bytes), 1, shape[-1] * bits, "little")
        integers = np.packbits(stream.reshape(*shape, bits), -1, "little").reshape(shape)
        return gs.Constant(_name(e, source), integers.astype(np.uint8 if bits == 8 else UINT4))

    return e.once((source.name, bits, shape), make)


def _default_zero_points(e: Expansion, bits: int, shape: tuple[int, ...]) -> gs.Constant:
    """Return the middle of the integers' range, for each block."""
    dtype = np.uint8 if bits == 8 else UINT4
    return e.once(("midpoints", bits, shape), lambda: e.model.constant(np.full(shape, 2 ** (bits - 1), dtype)))


def dequantise_matrix(
    e: Expansion,
    weights: Value,
    scales: Value,
    zero_points: Value | None,
    shape: tuple[int, int],
    bits: int,
    block_size: int,
    zero_points_in_one_row: bool = False,
) -> Value:
    """Dequantise a matrix of packed unsigned integers, whose rows are cut into blocks."""
    blocks = shape[0], math.ceil(shape[1] / block_size)
    integers = _integers(e, weights, "weights", bits, shape)
    if zero_points is None:
        zeros = _default_zero_points(e, bits, blocks)
    elif zero_points_in_one_row:
        row = _integers(e, zero_points, "zero points", bits, (math.prod(blocks),))
        zeros = e.model.constant(np.asarray(row.values).reshape(blocks), name=row.name)
    else:
        zeros = _integers(e, zero_points, "zero points", bits, blocks)
    block_scales = shaped(e, scales, "scales", blocks)
    return e.value(e.op("DequantizeLinear", integers, block_scales, zeros, axis=1, block_size=block_size), scales.dtype)


@expands("MatMulNBits")
def matmul_n_bits(
    e: Expansion,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None,
    g_idx: Value | None,
    bias: Value | None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it allows a runtime to round the activations; the exact product is always right
    weight_prepacked: int = 0,
) -> Value:
    refuse_any(weight_prepacked=weight_prepacked)
    e.require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    blocks = math.ceil(K / block_size)
    if g_idx is not None and not np.array_equal(stored(e, g_idx, "groups").values[:K], np.arange(K) // block_size):
        raise RefusedError("with a g_idx that reorders the columns")
    is_fractional = zero_points is not None and zero_points.dtype != np.uint8
    matrix = dequantise_matrix(e, weights, scales, None if is_fractional else zero_points, (N, K), bits, block_size)
    product = e.call("MatMul", x, e.transpose(matrix, [1, 0]))
    if zero_points and is_fractional:
        # DequantizeLinear takes whole zero points only. The rest is one number for each block, times its inputs' sum.
        rest = 2 ** (bits - 1) - shaped(e, zero_points, "zero points", (N, blocks)).values
        offsets = rest * shaped(e, scales, "scales", (N, blocks)).values
        members = np.arange(K)[:, None] // block_size == np.arange(blocks)
        product += e.call("MatMul", e.call("MatMul", x, members.astype(offsets.dtype)), offsets.T)
    return e.sum(product, bias)


@expands("GatherBlockQuantized")
def gather_block_quantized(
    e: Expansion,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    shape, scales_shape = (tuple(e.static_dim(x, axis) for axis in range(e.rank(x))) for x in (data, scales))
    integers: gs.Tensor
    zeros: list[gs.Tensor]
    if data.dtype == np.uint8:
        integers = _integers(e, data, "weights", bits, (*shape[:-1], shape[-1] * 8 // max(bits, 1)))
        given = zero_points and _integers(e, zero_points, "zero points", bits, scales_shape)
        zeros = [given or _default_zero_points(e, bits, scales_shape)]
    elif "int" in data.dtype.name and bit_width(data.dtype) == 4:
        integers = data.tensor
        zeros = [] if zero_points is None else [zero_points.tensor]
    else:
        raise RefusedError(f"on {data.dtype} weights")
    block_scales = shaped(e, scales, "scales", scales_shape)
    table = e.call(
        "DequantizeLinear", integers, block_scales, *zeros, axis=quantize_axis % len(shape), block_size=block_size
    )
    return e.call("Gather", table, indices, axis=gather_axis)


@expands("MatMulBnb4")
def matmul_bnb4(
    e: Expansion,
    x: Value,
    weights: Value,
    absmax: Value,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    transB: int = 1,  # noqa: N803
    training_mode: int = 0,
) -> Value:
    """Look each value up in a code book. Blocks run through the flattened matrix, across its rows."""
    e.require(min(K, N, block_size) > 0 and quant_type in (0, 1), "its sizes or its quant_type are out of range")
    if not transB:
        raise RefusedError("with transB=0")  # it is for training, and onnxruntime's CPU kernel gets it wrong
    if K % 2:
        raise RefusedError("with an odd K")
    # The largest blocks that no row cuts. Each has the scale of the block that it lies in.
    block = math.gcd(K, block_size)
    given = shaped(e, absmax, "scales", (math.ceil(N * K / block_size),)).values
    scales = given.repeat(block_size // block)[: N * K // block].reshape(N, K // block)
    # bitsandbytes puts the first of two values in the high bits, and ONNX in the low ones.
    pairs = shaped(e, weights, "weights", (N * K // 2,)).values
    name = _name(e, stored(e, weights, "weights"))
    integers = as_nibbles(gs.Constant(name, pairs << 4 | pairs >> 4), name, (N, K))
    matrix = look_up(e, integers, np.array(_CODE_BOOKS[quant_type], scales.dtype), scales)
    return e.call("MatMul", x, e.transpose(matrix, [1, 0]))

"""Products, normalisations, convolutions, recurrences, attention, signals and quantisation."""

from __future__ import annotations

import numpy as np

from .arithmetic import each
from .expressions import Family, Input, microsoft, op
from .values import between, lengths_up_to, positions_in, reals, truths


def weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


image, signal, volume = (
    Input("image", "n 4 h w", reals),
    Input("signal", "n 4 w", reals),
    Input("volume", "n 2 3 h w", reals),
)
left, right, shared = Input("left", "n h w", reals), Input("right", "n w h", reals), Input("shared", "1 w 3", reals)
squares, steps = Input("squares", "n 3 3", reals), Input("steps", "w n 3", reals)
lengths = Input("lengths", "n", lengths_up_to("w"), "int32")
queries, keys = Input("queries", "n 4 h 4", reals), Input("keys", "n 2 w 4", reals)
visible, places = Input("visible", "n 1 h w", truths, "bool"), Input("places", "n h", between(0, 9), "int64")
labels, wave = Input("labels", "n w", between(0, 3), "int64"), Input("wave", "n 24 1", reals)
codes, code_rows = (
    Input("codes", "n 4 h w", between(0, 255), "uint8"),
    Input("code_rows", "n 4", between(0, 255), "uint8"),
)
cache, slots = Input("cache", "n 2 w 4", reals), Input("slots", "n", positions_in("w", negative=False), "int64")
SIZES = [{"n": 3, "h": 6, "w": 7}, {"n": 1, "h": 1, "w": 1}, {"n": 2, "h": 3, "w": 4}]
EMPTY = [{"n": 0, "h": 3, "w": 4}, {"n": 2, "h": 0, "w": 4}, {"n": 2, "h": 3, "w": 0}]
ZERO = np.uint8(128)
CODES = (codes, 0.05, ZERO)

PRODUCTS = [
    op.MatMul(left, right),
    op.MatMul(left, shared),
    op.MatMul(image, op.Unsqueeze(right, [1])),
    op.MatMul(op.Transpose(signal, perm=[0, 2, 1]), weights(4, 5)),
    op.MatMul(op.Transpose(signal, perm=[0, 2, 1]), weights(4, 1200)),
    op.Gemm(op.Flatten(left, axis=2), op.Squeeze(shared, [0]), weights(3), alpha=0.5, beta=2.0),
    op.Einsum(left, right, equation="bij,bjk->bik"),
    op.Einsum(left, left, equation="...ij,...ij->..."),
]
NORMALISATIONS = [
    op.LayerNormalization(op.Transpose(signal, perm=[0, 2, 1]), weights(4), weights(4)),
    op.RMSNormalization(op.Transpose(signal, perm=[0, 2, 1]), weights(4)),
    op.BatchNormalization(image, weights(4), weights(4), weights(4), np.float32([0, 1, 2, 1e-3])),
    op.InstanceNormalization(image, weights(4), weights(4)),
    op.GroupNormalization(image, weights(4), weights(4), num_groups=2),
    op.MeanVarianceNormalization(op.Concat(image, op.Add(image, 100.0), axis=0)),
    op.LRN(image, size=3),
    *(op.LpNormalization(signal, p=p) for p in (1, 2)),
]
WINDOWS = [
    op.Conv(image, weights(2, 4, 3, 3), weights(2), pads=[1, 1, 1, 1]),
    op.Conv(image, weights(6, 2, 2, 3), group=2, strides=[2, 1], auto_pad="SAME_LOWER"),
    op.Conv(image, weights(8, 1, 3, 3), group=4, dilations=[2, 2], pads=[2, 2, 2, 2]),
    op.Conv(signal, weights(3, 4, 3), strides=[2], auto_pad="SAME_UPPER"),
    op.Conv(volume, weights(2, 2, 2, 1, 1)),
    *(op.Conv(image, weights(8, 1, 3, 3), group=4, strides=s, pads=[1, 1, 1, 1]) for s in ([1, 2], [4, 2], [1, 5])),
    op.ConvTranspose(image, weights(4, 2, 3, 3), weights(2), strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]),
    op.ConvTranspose(signal, weights(4, 1, 2), strides=[3], group=2, dilations=[2]),
    *each("MaxPool AveragePool LpPool", image, kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2], ceil_mode=1),
    *each("MaxPool AveragePool", image, kernel_shape=[2, 3], auto_pad="SAME_LOWER"),
    *each("MaxPool AveragePool", volume, kernel_shape=[2, 1, 1]),
    op.AveragePool(signal, kernel_shape=[3], pads=[2, 1], count_include_pad=1),
    op.MaxPool(codes, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    *(op.DepthToSpace(image, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    op.SpaceToDepth(op.Tile(image, [1, 1, 2, 2]), blocksize=2),
    microsoft.FusedConv(image, weights(2, 4, 1, 1), weights(2), activation="Relu"),
]
RECURRENCES = [
    case
    for name, gates, outputs in (("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3))
    for case in getattr(op, name)(
        steps, weights(2, 2 * gates, 3), weights(2, 2 * gates, 2), weights(2, 4 * gates), lengths,
        hidden_size=2, direction="bidirectional",
    ).each_of(outputs)
]  # fmt: skip
ATTENTION = [
    op.Attention(queries, keys, keys),
    op.Attention(queries, keys, keys, visible),
    op.Attention(keys, keys, keys, is_causal=1),
    op.RotaryEmbedding(queries, weights(10, 2), weights(10, 2)[::-1], places),
]
SIGNALS = [
    op.DFT(op.Unsqueeze(signal, [3]), None, 2),
    op.DFT(wave, 16, 1, onesided=1),
    op.STFT(wave, 4, op.HannWindow(8), 8, onesided=1),
    *(op.Mul(wave, window) for window in each("HannWindow HammingWindow BlackmanWindow", 5)),
    op.Mul(op.ReduceSum(wave), op.MelWeightMatrix(4, 16, 8000, 0.0, 4000.0)),
]
RARE = [
    op.Det(squares),
    microsoft.Inverse(op.Add(op.Tanh(squares), 4 * np.eye(3, dtype=np.float32))),
    op.NegativeLogLikelihoodLoss(signal, labels, reduction="sum", ignore_index=1),
    op.SoftmaxCrossEntropyLoss(signal, labels, reduction="none"),
]
QUANTISED = [
    op.QuantizeLinear(image, 0.2, ZERO),
    op.QuantizeLinear(image, 1.0, np.int8(-3)),
    op.DequantizeLinear(*CODES),
    *op.DynamicQuantizeLinear(image).each_of(3),
    op.MatMulInteger(code_rows, np.uint8([[255, 0], [255, 1], [255, 2], [255, 3]]), ZERO),
    op.ConvInteger(codes, np.full((2, 4, 1, 1), 255, np.uint8), ZERO),
]
# Two ways to compute these may land on either side of a half.
REQUANTISED = [
    op.QLinearMatMul(code_rows, 0.05, ZERO, np.full((4, 2), 140, np.uint8), 0.03, ZERO, 0.07, ZERO),
    op.QLinearConv(*CODES, np.full((2, 4, 1, 1), 140, np.uint8), 0.03, ZERO, 0.07, ZERO),
    microsoft.QLinearAdd(*CODES, *CODES, 0.07, ZERO),
    microsoft.QLinearMul(*CODES, *CODES, 0.07, ZERO),
    microsoft.QLinearSigmoid(*CODES, 1 / 256, np.uint8(0)),
    microsoft.QLinearLeakyRelu(*CODES, 0.07, ZERO, alpha=0.1),
    microsoft.QLinearSoftmax(*CODES, 1 / 256, np.uint8(0), axis=-1, opset=13),
    microsoft.QLinearSoftmax(*CODES, 1 / 256, np.uint8(0), axis=2, opset=11),
    microsoft.QLinearWhere(op.Greater(CODES[0], ZERO), *CODES, CODES[0], 0.02, ZERO, 0.07, ZERO),
    microsoft.QLinearGlobalAveragePool(*CODES, 0.07, ZERO, channels_last=0),
    microsoft.QLinearAveragePool(*CODES, 0.07, ZERO, kernel_shape=[1, 1]),
    microsoft.QLinearConcat(0.07, ZERO, *CODES, *CODES, axis=1),
    microsoft.QGemm(code_rows, 0.05, ZERO, np.full((4, 2), 140, np.uint8), 0.03, ZERO, None, 0.07, ZERO),
]

FAMILIES = [
    Family("products", PRODUCTS, SIZES + EMPTY, sums=True),
    Family("normalisations", NORMALISATIONS, SIZES + EMPTY[:1], ("plain", "ties"), opset=23, atol=1e-4),
    Family("windows", WINDOWS, SIZES + EMPTY[:1], sums=True),
    Family("recurrences", RECURRENCES, SIZES, ("plain", "ties"), atol=1e-5),
    Family("attention", ATTENTION, SIZES, ("plain", "ties"), opset=23, sums=True),
    Family("signals", SIGNALS, SIZES, sums=True, atol=2e-5),
    Family("rare", RARE, SIZES, ("plain", "ties"), sums=True),
    Family(
        "opset 24",
        [op.Swish(image), op.TensorScatter(cache, op.Slice(keys, [0], [1], [2]), slots)],
        SIZES, opset=24,
    ),
    Family("quantised", QUANTISED, SIZES, ("plain", "ties", "large", "huge")),
    Family("requantised", REQUANTISED, SIZES, ("plain",), atol=1),
]  # fmt: skip

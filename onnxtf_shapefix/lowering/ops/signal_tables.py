"""Window functions and the mel filter bank. onnx2tf's handlers crash on these, or compute another window."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from .. import portable
from ..op import Op, UnsupportedError, lowers

# The weights of cos(0), cos(angle) and cos(2 * angle).
_COSINE_SUMS = {"HannWindow": (0.5, -0.5), "HammingWindow": (25 / 46, -21 / 46), "BlackmanWindow": (0.42, -0.5, 0.08)}


@lowers(*_COSINE_SUMS)
def window(op: Op) -> Any:
    [length] = op.ints(0)
    period = tf.cast(length if op.attr("periodic", 1) else length - 1, tf.float32)
    angles = tf.cast(tf.range(length), tf.float32) * (2 * math.pi / period)
    level, *weights = _COSINE_SUMS[op.node.op]
    return level + portable.total([weight * tf.cos(turns * angles) for turns, weight in enumerate(weights, 1)])


@lowers("MelWeightMatrix")
def mel_weights(op: Op) -> Any:
    """A triangle for each band, whose corners are whole frequency bins."""
    settings = [constant.item() for index in range(5) if (constant := op.context.info(index).constant) is not None]
    if len(settings) < 5:
        raise UnsupportedError("its operands are not constants")
    bands, length, rate, *edges = settings
    low, high = 2595 * np.log10(1 + np.array(edges) / 700)
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    sides = np.where(
        bins < peak, (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    )
    return tf.constant(np.where(bins == peak, 1, np.maximum(sides, 0)), op.dtype)

"""NonMaxSuppression. onnx2tf's handler unrolls over images and classes, so needs both to be static.

The runtimes' kernels differ from onnxruntime's on tied scores, on boxes with no area, and at an overlap that equals the
threshold. So they are given ranks for scores, and stand-ins for such boxes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ...ir.capabilities import Can
from .. import portable, sizes
from ..handlers import lower_with_handler
from ..op import Op, lowers
from .control_flow import iterate

_FLOAT = np.finfo(np.float32)


def _boxes(op: Op, overlap: tf.Tensor) -> tf.Tensor:
    """Corners, with one more box at the end, so that there always is one.

    LiteRT picks a box again and again unless it suppresses itself. A box that can suppress nothing is therefore
    replaced by one with an area, in a row of such that lies clear of all others.
    """
    images, _, count = op.dims(1)
    boxes = portable.pad(op.target, portable.reshape(op.input(), [images, count, 4]), [(0, 0), (0, 1), (0, 0)], 0, True)
    first, second = (portable.slice_axis(op.target, boxes, 2, start, 2) for start in (0, 2))
    if op.attr("center_point_box"):
        low, high = first - second / 2, first + second / 2
    else:
        low, high = tf.minimum(first, second), tf.maximum(first, second)
    height, width = (portable.slice_axis(op.target, tf.maximum(high - low, 0), 2, side, 1) for side in (0, 1))
    clear = tf.reduce_max(tf.concat([tf.reshape(high, [-1]), [1.0]], 0))
    places = tf.cast(portable.positions(count + 1, 1, 3), tf.float32)
    stand_ins = clear * [2.0, 0.0, 3.0, 0.0] + places * [0.0, 2.0, 0.0, 2.0] + [0.0, 0.0, 0.0, 1.0]
    return tf.where((height * width > 0) & (overlap < 1), tf.concat([low, high], 2), stand_ins)


@lowers("NonMaxSuppression")
def non_max_suppression(op: Op) -> Any:
    if "switch_nms_version" in op.target.handler_options:
        return lower_with_handler(op)
    images, classes, count = op.dims(1)
    most = sizes.minimum(sizes.maximum(op.ints(2)[0], 0), count) if op.has(2) else 0
    overlap = tf.reshape(op.input(3), []) if op.has(3) else tf.zeros([])
    boxes = portable.reshape(_boxes(op, overlap), [images, count + 1, 4])  # LiteRT's converter must see the 4
    if not op.target.can(Can.STRICT_OVERLAP):  # the next float up
        overlap = tf.minimum(overlap + tf.maximum(overlap * (0.75 * float(_FLOAT.eps)), float(_FLOAT.tiny)), 1)
    scores = portable.reshape(op.input(1), [images * classes, count])
    scores = portable.pad(op.target, scores, [(0, 0), (0, 1)], -math.inf, True)

    def step(counter: tf.Tensor, state: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        image, row = counter // classes, tf.gather(scores, counter)
        passing = tf.reduce_sum(tf.cast(row > tf.reshape(op.input(4), []), tf.int32)) if op.has(4) else count
        _, candidates = tf.math.top_k(row, sizes.maximum(passing, 1))
        picked, valid = tf.raw_ops.NonMaxSuppressionV4(
            boxes=tf.gather(tf.gather(boxes, image), candidates),
            scores=tf.cast(passing - tf.range(sizes.maximum(passing, 1)), tf.float32),
            max_output_size=sizes.maximum(most, 1), iou_threshold=overlap, score_threshold=0.5,
            pad_to_max_output_size=True,
        )  # fmt: skip
        valid = tf.minimum(valid, most)
        picked = portable.slice_axis(op.target, tf.gather(candidates, picked), 0, 0, valid)
        found = tf.stack([tf.fill([valid], image), tf.fill([valid], counter % classes), picked], 1)
        return True, [tf.concat([state[0], found], 0)], []

    # A first row that is dropped again spares the runtimes an empty loop state.
    [rows], _ = iterate(op.target, step, images * classes, True, [tf.zeros([1, 3], tf.int32)], [[None, 3]], [])
    return portable.slice_axis(op.target, rows, 0, 1, tf.shape(rows)[0] - 1)

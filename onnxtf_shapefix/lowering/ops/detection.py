"""NonMaxSuppression. onnx2tf's handler unrolls over images and classes, so needs both to be static."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from .. import portable, sizes
from ..handlers import lower_with_handler
from ..op import Op, lowers
from .control_flow import iterate


@lowers("NonMaxSuppression")
def non_max_suppression(op: Op) -> Any:
    if "switch_nms_version" in op.target.handler_options:
        return lower_with_handler(op)
    images, classes, count = op.dims(1)
    boxes = portable.reshape(op.input(), [images, count, 4])  # LiteRT's converter must see the 4
    if op.attr("center_point_box"):
        centres, extents = (portable.cut(op.target, boxes, 2, start, 2) for start in (0, 2))
        boxes = tf.concat([centres - extents / 2, centres + extents / 2], 2)
    most = sizes.minimum(sizes.maximum(op.ints(2)[0], 0), count) if op.has(2) else 0
    overlap, floor = (
        tf.reshape(op.input(i), []) if op.has(i) else default for i, default in ((3, 0.0), (4, -math.inf))
    )
    scores = portable.reshape(op.input(1), [images * classes, count])

    def step(counter: tf.Tensor, state: list[tf.Tensor]) -> tuple[Any, list[tf.Tensor], list[tf.Tensor]]:
        image = counter // classes
        picked, valid = tf.raw_ops.NonMaxSuppressionV4(
            boxes=tf.gather(boxes, image), scores=tf.gather(scores, counter), max_output_size=most,
            iou_threshold=overlap, score_threshold=floor, pad_to_max_output_size=True,
        )  # fmt: skip
        picked = portable.cut(op.target, picked, 0, 0, valid)
        found = tf.stack([tf.fill([valid], image), tf.fill([valid], counter % classes), picked], 1)
        return True, [tf.concat([state[0], found], 0)], []

    # A first row that is dropped again spares the runtimes an empty loop state.
    [rows], _ = iterate(op.target, step, images * classes, True, [tf.zeros([1, 3], tf.int32)], [[None, 3]], [])
    return portable.cut(op.target, rows, 0, 1, tf.shape(rows)[0] - 1)

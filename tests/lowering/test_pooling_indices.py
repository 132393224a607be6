"""MaxPool's indices, MaxUnpool and MaxRoiPool. scripts/edge_sweep.py has more of their forms."""

import numpy as np
from support import assert_same, fixed, in_process, session, write


def test_pooling_that_finds_positions(tmp_path, runtime):
    graph = """g (float[n, 2, h, w] x, float[k, 5] regions) =>
            (int64[] plain, int64[] by_column, float[] unpooled, float[] fitted, float[] pooled) {
        largest, plain = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        unread, by_column = MaxPool<kernel_shape=[3, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 1, 1, 1],
                                    ceil_mode=1, storage_order=1>(x)
        shape = Shape(x)
        fitted = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(largest, plain, shape)
        ones, places = MaxPool<kernel_shape=[2, 2]>(x)
        unpooled = MaxUnpool<kernel_shape=[2, 2]>(ones, places)
        pooled = MaxRoiPool<pooled_shape=[2, 3], spatial_scale=0.5>(x, regions) }"""
    path, random = write(tmp_path, graph), np.random.default_rng(0)
    run = in_process(fixed(path), runtime, tmp_path)
    for batch, height, width, count in [(2, 7, 6, 9), (1, 2, 3, 1), (3, 9, 12, 20)]:
        regions = np.column_stack([random.integers(0, batch, count), random.integers(-5, 20, (count, 4))])
        feed = {"x": np.float32(random.integers(-3, 2, (batch, 2, height, width))), "regions": np.float32(regions)}
        assert_same(run(feed), session(path)(feed))

"""A weight whose 4-bit codes stand for the numbers in a table, as bitsandbytes' NF4 and FP4 do."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir.packed import PackedConstant, PackedWeight
from ...passes.expand.code_books import DOMAIN, LOOK_UP
from ..op import Op, lowers
from ..scope import LazyTensor


@lowers(LOOK_UP, domain=DOMAIN)
def look_up(op: Op) -> Any:
    codes, code_book, scales = (op.value(index).array for index in range(3))
    (rows, columns), blocks = codes.shape, scales.shape[1]
    weight = PackedWeight(
        lambda: codes.astype(np.int32), rows, columns, 4, columns // blocks, scales[..., 0].astype(np.float32),
        np.zeros((1, 1), np.float32), code_book=code_book.astype(np.float32),
    )  # fmt: skip
    return LazyTensor(PackedConstant(op.node.outputs[0].name, weight))

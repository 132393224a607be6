"""For a .tflite file: what LiteRT has no built-in operator for, or gets wrong when sizes change.

before   Erf(x)            [batch, seq, n] * [batch, 1, n]
after    a polynomial      [batch, seq, n] * Gather([batch, 1, n], [0], axis=1)
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .numbers import magnitude
from .rewriting import Rules, Site

RULES = Rules("LiteRT's operators")
BROADCASTS = Rules("LiteRT's broadcasts")
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
_ERF_SCALE, _ERF_COEFFICIENTS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@RULES.on("Erf")
def erf(site: Site) -> Any:
    x = site.input()
    t = 1 / (site.op("Abs", x) * _ERF_SCALE + 1)
    polynomial: Any = 0
    for coefficient in _ERF_COEFFICIENTS:
        polynomial = (polynomial + coefficient) * t
    return site.op("Sign", x) * (1 - polynomial * site.op("Exp", site.op("Neg", x * x)))


@RULES.on("Abs")
def absolute(site: Site) -> Any:
    return magnitude(site, site.input()) if site.input().dtype.kind == "i" else None


@RULES.on("Sign")
def sign(site: Site) -> Any:
    x = site.input()
    return site.cast(x > 0, x.dtype) - site.cast(x < 0, x.dtype) if x.dtype.kind == "i" else None


@BROADCASTS.on("Add", "Sub", "Mul", "Div", "Max", "Min")
def broadcast(site: Site) -> Any:
    """XNNPACK plans to compute the product in the smaller operand's memory if it first sees a `seq` of 1.

    It keeps that plan for longer inputs, which come out wrong. It never reuses what a Gather made.
    """
    result, operands, changed = site.result_shape(), site.inputs(), False
    for index, x in enumerate(operands):
        shape = site.context.info(index).static_shape
        if shape is None or x.dtype != np.float32 or site.constant(index) is not None:
            continue
        missing = len(result) - len(shape)
        spread = {
            axis: result[axis] for axis, dim in enumerate([1] * missing + shape) if dim == 1 and result[axis] != 1
        }
        if spread and set(spread.values()) == {None}:
            operands[index] = site.op("Gather", site.unsqueeze(x, *range(missing)), [0], axis=min(spread))
            changed = True
    return site.again(*operands) if changed else None

"""Elementwise operators and reductions."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto as Type

from .expressions import Family, Input, op
from .values import among, between, divisors, integers, reals, truths

x, z, row = Input("x", "n m", reals), Input("z", "n m", reals), Input("row", "m", reals)
cube = Input("cube", "n 3 m", reals)
i, j = Input("i", "n m", integers, "int64"), Input("j", "n m", integers, "int64")
divisor, small = Input("divisor", "n m", divisors, "int64"), Input("small", "n m", between(0, 7), "int64")
whole = Input("whole", "n m", between(0, 400))
flag, other_flag = Input("flag", "n m", truths, "bool"), Input("other_flag", "m", truths, "bool")
byte, other_byte = (Input(name, "n m", between(0, 255), "uint8") for name in ("byte", "other_byte"))
exponent = Input("exponent", "n m", among(-2, -1, 0, 0.5, 1, 2, 3))
SIZES = [{"n": 7, "m": 19}, {"n": 1, "m": 1}, {"n": 0, "m": 3}, {"n": 2, "m": 0}, {"n": 2, "m": 4}]
# onnxruntime dies on an empty TopK, OneHot or integer mean.
FILLED = [sizes for sizes in SIZES if all(sizes.values())]


def each(names: str, *operands: object, **attrs: object) -> list:
    return [getattr(op, name)(*operands, **attrs) for name in names.split()]


def as_int32(operand: object) -> object:
    return op.Cast(operand, to=Type.INT32)


def as_int64(operand: object) -> object:
    return op.Cast(operand, to=Type.INT64)


ACTIVATIONS = [
    *each("Abs Ceil Celu Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Round Selu", x),
    *each("Shrink Sigmoid Sign Softplus Softsign Tanh ThresholdedRelu Reciprocal Identity Dropout", x),
    *each("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Log Sqrt", x),
    *each("Celu Elu LeakyRelu ThresholdedRelu HardSigmoid", x, alpha=2.0),
    *each("Elu LeakyRelu ThresholdedRelu", x, alpha=-0.5),
    op.Selu(x, alpha=0.5, gamma=3.0),
    op.Shrink(x, bias=1.5, lambd=1.5),
    op.Gelu(x, approximate="tanh"),
    op.Gelu(op.Mul(z, 3.0)),
    op.Mul(x, 0.5),
    op.Clip(x, 0.0, 6.0),
    op.Clip(x, 2.0, -1.0),
    op.Clip(x, None, 1.0),
    op.PRelu(x, row),
]
QUOTIENTS = [op.Div(op.Mul(whole, by), by) for by in (3.0, 7.0, 60.0, 41.0)]
STEPS = [
    *(step for by in (3.0, 7.0, 60.0, 41.0, 0.1) for step in each("Ceil Floor", op.Div(whole, by))),
    *map(as_int64, QUOTIENTS),
    *(op.Equal(quotient, whole) for quotient in QUOTIENTS),
    op.Round(op.Div(whole, 14.0)),
    op.Floor(op.Add(op.Div(op.Sub(whole, 25.0), 10.0), 1.0)),
    op.Floor(op.Mul(op.Mul(whole, 0.7), 10.0)),
    op.Floor(op.Mul(op.Div(whole, 49.0), 49.0)),
    op.Ceil(op.Sub(op.Add(whole, 0.3), 0.3)),
    op.Ceil(op.Transpose(op.Relu(op.Div(whole, 15.0)))),
    op.GreaterOrEqual(op.Div(whole, 41.0), 1.0),
    op.Ceil(op.Div(whole, op.Cast(op.Shape(whole, end=1), to=Type.FLOAT))),
    *each("Floor Ceil", op.Sqrt(op.Mul(whole, whole))),
    *each("Floor Ceil", op.Sqrt(whole)),
    *each("Floor Ceil", op.Pow(whole, 0.5)),
    *each("Floor Ceil", op.ReduceMean(op.Expand(op.Unsqueeze(whole, [2]), [1, 1, 41]), [2])),
    op.Floor(op.Mul(op.Reciprocal(op.Add(whole, 1.0)), op.Add(whole, 1.0))),
    op.Floor(op.Pow(10.0, op.Cast(small, to=Type.FLOAT))),
    op.Mod(whole, 60.0, fmod=1),
    op.Mod(op.Div(whole, 3.0), 1.0, fmod=1),
]
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
CHOICES = [
    *(
        case
        for last in (0, 1)
        for axis in (0, -1)
        for case in each("ArgMax ArgMin", x, axis=axis, select_last_index=last)
    ),
    *op.TopK(x, [1], axis=0).each_of(2),
    *(case for largest in (0, 1) for case in op.TopK(x, op.Shape(x, start=1), largest=largest).each_of(2)),
    *op.TopK(x, [0]).each_of(2),
    op.Hardmax(x),
    op.OneHot(op.Sub(small, 4), 3, [-1.0, 2.0]),
    op.OneHot(small, 2, [0, 1], axis=0),
]

FAMILIES = [
    Family("activations", ACTIVATIONS, SIZES, ("plain", "ties", "large", "huge", "tiny")),
    Family("trigonometry", each("Sin Cos Tan", x), SIZES),
    Family(
        "near zero",
        [*each("Asin Asinh Atan Atanh Erf Sin Sinh Tan Tanh Softsign Mish Gelu", x), op.Softplus(op.Log(op.Abs(x)))],
        SIZES[:1], ("tiny",), atol=0,
    ),
    Family(
        "infinities",
        [
            *each("Abs Neg Exp Relu Sigmoid Tanh Softplus Elu LeakyRelu HardSigmoid Erf Atan Sign Floor Round", x),
            *each("Sqrt Log Reciprocal ThresholdedRelu Sinh Cosh Asinh", x),
            *each("Add Sub Mul Div Min Max Equal Less", x, z),
            op.Clip(x, -1.0, 1.0),
            op.Where(other_flag, x, -1e9),
            op.Where(other_flag, -np.inf, x),
        ],
        SIZES[:1], ("infinite",),
    ),
    Family(
        "not a number",
        [
            *each("IsNaN IsInf", x),
            op.IsInf(x, detect_negative=0),
            *each("Equal Less LessOrEqual Greater GreaterOrEqual", x, z),
            op.Not(op.Less(x, z)),
            op.Cast(x, to=Type.BOOL),
            op.Where(op.IsNaN(x), 0.0, x),
            op.Where(other_flag, -1e9, op.Where(other_flag, x, 1.0)),
            op.IsNaN(op.Div(x, z)),
        ],
        SIZES[:1], ("nan",),
    ),
    Family(
        "binary",
        [
            *each("Add Sub Mul Div Min Max Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual", x, row),
            op.Mod(x, op.Add(op.Abs(z), 0.5), fmod=1),
            op.Pow(x, exponent),
            *(op.Pow(x, power) for power in (0.0, 2.0, 3.0, 5.0, -1.0, 0.5, -0.5, 1.5)),
            op.Reciprocal(op.Sqrt(op.Abs(x))),
            op.Div(z, op.Sqrt(op.Abs(x))),
            op.Where(flag, x, row),
            *each("And Or Xor Equal", flag, other_flag),
            *(op.Cast(x, to=kind) for kind in (Type.INT32, Type.INT64, Type.BOOL)),
            op.Cast(op.Cast(x, to=Type.INT32), to=Type.FLOAT),
            op.Cast(op.Cast(x, to=Type.BOOL), to=Type.FLOAT),
            op.CastLike(flag, x),
        ],
        SIZES,
    ),
    Family("steps", STEPS, [{"n": 41, "m": 60}], ("plain",), rtol=0),
    Family(
        "integers",
        [
            *each("Abs Neg Sign BitwiseNot", i),
            *each("Add Sub Min Max Equal Less GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor", i, j),
            *each("Div Mod", i, divisor),
            *each("Div Mod Mul", i, 7),
            op.Div(i, -1000),
            op.Mod(as_int32(i), as_int32(divisor), fmod=1),
            op.Relu(as_int32(i)),
            op.Clip(i, -3, 2**26 + 1),
            op.Where(flag, i, j),
            op.Pow(op.Sub(small, 3), small),
            op.Pow(small, 11),
            op.Pow(3, op.Add(small, 12)),
            *(op.Cast(i, to=kind) for kind in (Type.INT32, Type.INT16, Type.INT8, Type.UINT8, Type.BOOL, Type.FLOAT)),
            *each("Add Sub Mul Max BitwiseAnd BitwiseOr BitwiseXor", byte, other_byte),
            op.BitwiseNot(byte),
            *(op.BitShift(byte, op.Cast(small, to=Type.UINT8), direction=way) for way in ("LEFT", "RIGHT")),
            op.BitShift(op.Cast(op.Abs(i), to=Type.UINT64), op.Cast(small, to=Type.UINT64), direction="RIGHT"),
        ],
        SIZES, ("plain", "ties", "large", "huge"),
    ),
    Family(
        "integer reductions",
        [
            *each("ReduceMax ReduceMin ReduceMean ReduceSum ReduceL1", i, [1]),
            op.ReduceProd(op.Min(small, 2), [0]),
            *each("ArgMax ArgMin", i, axis=1),
            op.ArgMax(byte, axis=1, select_last_index=1),
            *each("ReduceMax ReduceMin", flag, [1]),
            *op.TopK(i, op.Shape(i, start=1), largest=0).each_of(2),
            *op.TopK(i, [1]).each_of(2),
            op.CumSum(i, 1),
            op.MatMul(i, op.Transpose(op.Mod(small, 2))),
        ],
        FILLED, ("plain", "ties", "large", "huge"),
    ),
    Family(
        "reductions",
        [
            *each(REDUCTIONS, cube, [2]),
            *each(REDUCTIONS, cube, [0, 1], keepdims=0),
            *each("ReduceSum ReduceMax", cube),
            op.ReduceSum(op.Pad(cube, [1, 0, 1, 0, 0, 0]), noop_with_empty_axes=1),
            op.ReduceProd(cube, [1]),
            op.ReduceLogSum(op.Abs(cube), [2]),
            op.CumSum(cube, -1),
            op.CumSum(cube, 0, exclusive=1, reverse=1),
            *each("GlobalAveragePool GlobalMaxPool GlobalLpPool", cube),
        ],
        SIZES, sums=True,
    ),
    Family("choices", CHOICES, FILLED, ("plain", "ties", "masked", "infinite")),
    Family(
        "masked rows",
        [
            *each("Softmax LogSoftmax", x),
            *each("Softmax LogSoftmax", cube, axis=1),
            *each("ReduceMax ReduceMin ReduceSum ReduceLogSumExp", x, [1]),
            op.Where(op.IsNaN(op.Softmax(x)), 0.0, op.Softmax(x)),
            op.Softmax(op.Where(flag, float(np.finfo(np.float32).min), op.Max(x, -50.0))),
            op.CumSum(x, 1, exclusive=1),
        ],
        SIZES, ("ties", "large", "masked"),
    ),
]  # fmt: skip

"""What is known of each operator, in one table keyed by (domain, op). It is read without TensorFlow.

The rows below give the traits that passes ask about. `shapes.context.rule` adds an operator's shape rule, and with it
the row, so an operator with no trait needs no line here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Literal, NamedTuple, Protocol

MICROSOFT = "com.microsoft"
OperandRole = Literal["mask", "cache", "positions", "indices"]
EVERY_OPERAND = 1 << 20


class Trait(Flag):
    NONE = 0
    UNARY = auto()  # a function of each element of its one operand
    BROADCASTS = auto()  # a function of the elements of several operands, broadcast together
    COMPARES = auto()
    REDUCES = auto()
    ELEMENTWISE = auto()  # no element sees another position
    REARRANGES = auto()  # its result holds the values of its first operand, moved or retyped
    COMBINES_MASKS = auto()  # masks are built from it
    KEEPS_AXES = auto()  # each axis of its operand is the same axis of its result
    ANY_LAYOUT = auto()  # it works as well on transposed operands
    FOLDS = auto()  # onnx's reference implementation may compute it from constants
    RANDOM = auto()
    ATTENDS = auto()  # it takes a softmax, under which any very negative mask is as good as another
    CONTRACTS = auto()  # it sums products of two operands
    CONVOLVES = auto()
    LEFT_TO_ONNX2TF = auto()  # it has a shape rule but no lowering: onnx2tf's handler or its ONNX function serves


class FloatForm(NamedTuple):
    """What an operator on quantised operands computes. Each is followed by its scale and its zero point."""

    op: str
    quantised: slice  # of its operands
    result_scale: int
    bias: int | None = None
    plain: int = 0  # how many operands, from the first, are taken as they are

    def quantised_operands(self, count: int) -> range:
        return range(count)[self.quantised][::3]


@dataclass
class OperatorSpec:
    traits: Trait = Trait.NONE
    rule: Callable[..., Any] | None = None
    expansion: Callable[..., Any] | None = None  # spells it out in simpler operators, before the analysis
    float_form: FloatForm | None = None
    data_operands: int = 1  # how many operands, from the first, are data and not settings
    state_operands: Sequence[int] = ()  # later operands that have an axis of the data
    size_operand: int | None = None  # the operand that holds the sizes of its result
    roles: Mapping[int, OperandRole] = field(default_factory=dict)

    @property
    def is_lowered(self) -> bool:
        """Whether `lowering.ops` has a function for it."""
        return self.rule is not None and Trait.LEFT_TO_ONNX2TF not in self.traits


class NodeLike(Protocol):
    op: str
    domain: str | None


OPERATORS: dict[tuple[str, str], OperatorSpec] = {}
_UNLISTED = OperatorSpec()


def key_of(node: NodeLike) -> tuple[str, str]:
    return node.domain or "", node.op


def operator_of(node: NodeLike) -> OperatorSpec:
    return OPERATORS.get(key_of(node), _UNLISTED)


def has(node: NodeLike, traits: Trait) -> bool:
    """Whether the node's operator has any of these traits."""
    return bool(operator_of(node).traits & traits)


def names_with(traits: Trait) -> list[str]:
    """The standard operators that have any of these traits."""
    return [op for (domain, op), operator in OPERATORS.items() if not domain and operator.traits & traits]


def declare(ops: str | Iterable[str], traits: Trait = Trait.NONE, domain: str = "", **facts: Any) -> None:
    for op in ops.split() if isinstance(ops, str) else ops:
        operator = OPERATORS.setdefault((domain, op), OperatorSpec())
        operator.traits |= traits
        vars(operator).update(facts)


_PLAIN = Trait.ELEMENTWISE | Trait.KEEPS_AXES | Trait.ANY_LAYOUT | Trait.FOLDS
declare("Abs Acos Acosh Asin Asinh Atan Atanh Cosh Erf Gelu IsInf IsNaN Relu Shrink Sign Sinh", Trait.UNARY | _PLAIN)
declare("BitwiseNot Elu Mish Neg Not Reciprocal Sigmoid Sin Softplus Softsign Sqrt Tan", Trait.UNARY | _PLAIN)
declare(
    "Ceil Celu Cos Exp Floor HardSigmoid HardSwish LeakyRelu Log Round Selu Swish Tanh ThresholdedRelu",
    Trait.UNARY | _PLAIN | Trait.LEFT_TO_ONNX2TF,
)
declare("Equal Greater GreaterOrEqual Less LessOrEqual", Trait.COMPARES | Trait.BROADCASTS)
declare("Add And Div Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor", Trait.BROADCASTS)
declare("BitShift BitwiseAnd BitwiseOr BitwiseXor", Trait.BROADCASTS)
declare(names_with(Trait.BROADCASTS), _PLAIN, data_operands=EVERY_OPERAND)
declare("Clip", _PLAIN)
declare("Cast Identity", Trait.ELEMENTWISE | Trait.KEEPS_AXES)
declare("Cast BatchNormalization Concat Split", Trait.ANY_LAYOUT)
declare("Add And Equal Greater Less Max Min Mul Not Or Sub Where", Trait.COMBINES_MASKS)
declare("Cast Expand Flatten Identity Pad Reshape Slice Squeeze Tile Transpose Unsqueeze", Trait.REARRANGES)
declare(
    [f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()],
    Trait.REDUCES | Trait.FOLDS,
)
declare("CumSum EyeLike GatherElements GatherND MatMul NonZero Pad Range ScatterElements ScatterND Trilu", Trait.FOLDS)
declare("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike", Trait.RANDOM)
declare("Conv Einsum Gemm MatMul", Trait.CONTRACTS)
declare("Conv ConvInteger ConvTranspose QLinearConv", Trait.CONVOLVES | Trait.KEEPS_AXES)
declare(
    """AveragePool BatchNormalization Concat DepthToSpace DequantizeLinear Dropout GlobalAveragePool GlobalMaxPool
    GridSample GroupNormalization InstanceNormalization LRN LogSoftmax MaxPool Pad QuantizeLinear ReduceMean Resize
    Slice Softmax SpaceToDepth Split""",
    Trait.KEEPS_AXES,
)
declare("Softmax", Trait.ATTENDS)
declare("Gather GatherElements GatherND", data_operands=2, roles={1: "indices"})
declare("Concat Einsum ScatterElements ScatterND", data_operands=EVERY_OPERAND)
declare("MatMul", data_operands=2)
declare("Gemm", data_operands=3)
declare("ConstantOfShape If Loop Range Shape Size", data_operands=0)
declare("Expand Pad Range Tile", size_operand=1)
declare("ConstantOfShape", size_operand=0)
declare("Resize", size_operand=3)
declare("GRU RNN", state_operands=(4, 5))
declare("LSTM", state_operands=(4, 5, 6))
declare("Loop", state_operands=range(2, 64))
declare("QLinearConv", float_form=FloatForm("Conv", slice(0, 6), 6, bias=8))
declare("QLinearMatMul", float_form=FloatForm("MatMul", slice(0, 6), 6))
declare("QGemm", domain=MICROSOFT, float_form=FloatForm("Gemm", slice(0, 6), 7, bias=6))
declare("QLinearConcat", domain=MICROSOFT, float_form=FloatForm("Concat", slice(2, None), 0))
declare("QLinearWhere", domain=MICROSOFT, float_form=FloatForm("Where", slice(1, 7), 7, plain=1))
for _op in ("Add", "Mul"):
    declare(f"QLinear{_op}", domain=MICROSOFT, float_form=FloatForm(_op, slice(0, 6), 6))
for _op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    declare(f"QLinear{_op}", domain=MICROSOFT, float_form=FloatForm(_op, slice(0, 3), 3))

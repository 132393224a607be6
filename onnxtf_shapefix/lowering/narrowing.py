"""Find where a runtime's narrower types would change a model's answer. This needs no TensorFlow.

float64 in float32    a node that needs an input's low digits is refused
int64 in 32 bits      a node that may overflow is computed in 64 bits after all, or is checked as it runs
float16 in float32    a Cast rounds, unless it only moves a float16 model's activations back to their type
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from ..analysis.roles import find_roles
from ..analysis.shapes.analysis import Analysis
from ..ir.model import all_constants, all_nodes, bit_width, is_float, producer, subgraphs
from ..ir.operators import Trait, has, names_with

_SEARCHED_NODES = 256
# Their results hold values of their operands.
_SELECTING = {
    *names_with(Trait.REARRANGES),
    *"Abs Clip Compress Concat Gather GatherElements GatherND Max Min Neg ReduceMax ReduceMin Relu Split Where".split(),
}
_DISCONTINUOUS = {"Ceil", "Floor", "Mod", "Round"}


def _search(start: gs.Tensor, neighbours: Callable[[gs.Tensor], list[gs.Tensor]]) -> Iterator[gs.Tensor]:
    pending, seen = [start], {start.name}
    while pending and len(seen) < _SEARCHED_NODES:
        yield (tensor := pending.pop())
        unseen = [other for other in neighbours(tensor) if other.name not in seen]
        seen.update(other.name for other in unseen)
        pending += unseen


def _largest(values: np.ndarray) -> float:
    return max(abs(float(values.min(initial=0))), abs(float(values.max(initial=0))))


# float64

# An offset that all the values of an operand share, as timestamps do, is still there in the result.
_KEEP_AN_OFFSET = _SELECTING | {*"Add AveragePool CumSum Div MaxPool Mean Mul ReduceMean ReduceSum Sub Sum".split()}
_CANCEL_AN_OFFSET = _DISCONTINUOUS | {
    *"ArgMax ArgMin Cos Hardmax LogSoftmax Sin Softmax Tan TopK Unique".split(),
    *(f"{kind}Normalization" for kind in ("Group", "Instance", "Layer", "MeanVariance")),
}
_HARMLESS_OFFSET = 2.0**11  # float32 holds values up to here within 1e-4


def needs_float64(analysis: Analysis, node: gs.Node) -> bool:
    """Whether the node's result rests on digits of an input that float64 holds, and float32 would drop."""
    subtracts = node.op in ("Add", "Sub") or has(node, Trait.COMPARES)
    from_input = [_keeps_an_input(analysis, tensor, or_integers=subtracts) for tensor in node.inputs]
    if not any(from_input):
        return False
    constants = [values for tensor in node.inputs if (values := analysis.info(tensor).constant) is not None]
    if node.op == "Cast":
        return not is_float(dtype := analysis.info(node.outputs[0]).dtype) and dtype != np.bool_
    if has(node, Trait.CONTRACTS):  # with weights that take differences
        return any(values.ndim > 1 and abs(values.sum()) < 1e-9 * np.abs(values).sum() for values in constants)
    if not subtracts:
        return node.op in _CANCEL_AN_OFFSET
    if all(from_input):
        return node.op != "Add" or any(_is_negated(analysis, tensor) for tensor in node.inputs)
    offsets = [np.minimum(values, 0) if node.op == "Add" else values for values in constants]
    return any(_largest(values) * _gain(analysis, node.outputs[0]) > _HARMLESS_OFFSET for values in offsets)


def must_cast_exactly(analysis: Analysis, cast: gs.Node) -> bool:
    """Whether a Cast of integers to float64 leads to a node such as Mod or Sin.

    Those are mostly positions or lengths, which float32 holds, so they are checked as the graph runs.
    """

    def results(tensor: gs.Tensor) -> list[gs.Tensor]:
        kept = (node.outputs[0] for node in tensor.outputs if node.op in _KEEP_AN_OFFSET)
        return [other for other in kept if analysis.info(other).dtype == np.float64]

    if analysis.info(cast.outputs[0]).dtype != np.float64 or not _holds_integer_data(analysis, cast.inputs[0]):
        return False
    return any(node.op in _CANCEL_AN_OFFSET for tensor in _search(cast.outputs[0], results) for node in tensor.outputs)


def _holds_integer_data(analysis: Analysis, tensor: gs.Tensor) -> bool:
    info = analysis.info(tensor)
    return info.dtype in (np.int32, np.int64, np.uint32, np.uint64) and info.value is None and info.span is None


def _keeps_an_input(analysis: Analysis, tensor: gs.Tensor, or_integers: bool) -> bool:
    """Whether a float64 tensor still has the offset of a float64 input or, if asked, of an integer one."""

    def is_wide_data(other: gs.Tensor) -> bool:
        is_float64 = analysis.info(other).dtype == np.float64 and analysis.info(other).constant is None
        return is_float64 or (or_integers and _holds_integer_data(analysis, other))

    def sources(result: gs.Tensor) -> list[gs.Tensor]:
        node = producer(result, *_KEEP_AN_OFFSET)
        return list(filter(is_wide_data, node.inputs[:1] if "Gather" in node.op else node.inputs)) if node else []

    def is_origin(other: gs.Tensor) -> bool:
        node = producer(other)
        return node is None or bool(subgraphs(node))

    is_float64_data = analysis.info(tensor).dtype == np.float64 and is_wide_data(tensor)
    return is_float64_data and any(map(is_origin, _search(tensor, sources)))


def _is_negated(analysis: Analysis, tensor: gs.Tensor) -> bool:
    node = producer(tensor, "Neg", "Mul")
    factors = [analysis.info(operand).constant for operand in node.inputs] if node else []
    return len(factors) == 1 or any(values is not None and (values < 0).any() for values in factors)


def _gain(analysis: Analysis, tensor: gs.Tensor) -> float:
    """Return the most by which a consumer scales the tensor up, as when a value is standardised."""
    gains = [1.0]
    for node in tensor.outputs:
        if node.op in ("Mul", "Div") and (factors := analysis.info(node.inputs[1]).constant) is not None:
            with np.errstate(divide="ignore"):
                gains.append(_largest(factors if node.op == "Mul" else 1 / factors))
    return max(gains)


# int64

INT32_LIMIT = 2.0**31
_LARGEST_SIZE = 2.0**24  # taken for a dynamic dim, a position or a token's id
_BOUND_BY_ROLE = {"mask": 1.0, "ids": _LARGEST_SIZE, "positions": _LARGEST_SIZE}
_FIXED_BOUNDS = {
    **dict.fromkeys(("Cos", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"), 1.0),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"), _LARGEST_SIZE),
    "Log": 128.0,
}
_SUMMING = ("CumSum", "ReduceL1", "ReduceMean", "ReduceSum")
_UNBOUNDED = ("Einsum", "Gemm", "MatMul", "Pow", "ReduceProd", "ReduceSumSquare")


def overflowing_nodes(analysis: Analysis) -> set[str]:
    """Name the nodes whose 64-bit or unsigned 32-bit result may not fit int32, though their operands do."""
    roles = find_roles(analysis)
    bounds = {name: _BOUND_BY_ROLE.get(role.kind, math.inf) for name, role in roles.items()}

    def bound_of(tensor: gs.Tensor) -> float:
        info = analysis.info(tensor)
        if info.dtype is None or info.dtype.kind not in "fiub":
            return math.inf
        if info.constant is not None and (info.dtype.kind != "f" or info.constant.size == 1):
            return _largest(info.constant)
        if (extremes := info.extremes()) and all(isinstance(end, int) for end in extremes):
            return _largest(np.array(extremes, float))
        bound = _LARGEST_SIZE if info.is_computable else bounds.get(tensor.name, math.inf)
        if info.dtype.kind == "f":
            return bound
        return min(bound, 1 if info.dtype.kind == "b" else 2.0 ** bit_width(info.dtype), INT32_LIMIT)

    found = set()
    for node in all_nodes(analysis.model.graph):
        info = analysis.info(node.outputs[0])
        if info.value is not None or (bound := _bound(analysis, node, bound_of)) is None:
            continue
        bounds[node.outputs[0].name] = bound
        is_unsigned = info.dtype in (np.uint32, np.uint64)
        may_wrap_below_zero = is_unsigned and node.op in ("Sub", "Cast")
        if (info.dtype == np.int64 or is_unsigned) and (bound > INT32_LIMIT or may_wrap_below_zero):
            found.add(node.name)
    return found


def _bound(analysis: Analysis, node: gs.Node, bound_of: Callable[[gs.Tensor], float]) -> float | None:
    """Return a limit on the magnitude of a node's finite results, or None if it does no arithmetic that we follow."""
    operands = (bound_of(tensor) for tensor in node.inputs if tensor.name)
    if node.op in ("Add", "Sub", "Sum"):
        return sum(operands)
    if node.op == "Mul":
        return math.prod(max(bound, 2.0**-64) for bound in operands)
    if node.op in _SUMMING:
        dims = analysis.info(node.inputs[0]).static_shape or [None]
        return next(operands) * min(math.prod(_LARGEST_SIZE if dim is None else dim for dim in dims), _LARGEST_SIZE)
    if node.op == "Div" and is_float(analysis.info(node.outputs[0]).dtype):
        divisor = analysis.info(node.inputs[1]).constant
        return next(operands) / float(np.abs(divisor).min()) if divisor is not None and divisor.all() else None
    if node.op in ("Concat", "Max", "Min", "Pad", "Range", "Where", "Clip"):
        return max(operands)
    if node.op == "Mod":
        return bound_of(node.inputs[1])
    if node.op in _SELECTING | _DISCONTINUOUS or node.op in ("Div", "CastLike"):
        return next(operands)
    if node.op in _UNBOUNDED or (node.op == "BitShift" and node.attrs["direction"] == "LEFT"):
        return math.inf
    return _FIXED_BOUNDS.get(node.op)


# float16

_LARGEST_BIAS = 16.0


def casts_that_round(analysis: Analysis) -> set[str]:
    """Name the results of the Casts to a float type of under 32 bits that have to round as that type does.

    All do, but in a model with float16 weights or inputs. That is computed in float32 throughout, so its Casts round
    only before a node that would magnify the difference.
    """
    graph = analysis.model.graph
    weights = (constant for constant in all_constants(graph) if constant.values.size > 1)
    is_float16_model = any(tensor.dtype == np.float16 for tensor in (*graph.inputs, *weights))
    found = set()
    for node in all_nodes(graph):
        if node.op in ("Cast", "CastLike"):
            source, dtype = (analysis.info(tensors[0]).dtype for tensors in (node.inputs, node.outputs))
            if not is_float(dtype) or bit_width(dtype) >= 32 or source in (dtype, np.bool_):
                continue
            if dtype != np.float16 or not is_float16_model or _is_magnified(analysis, node.outputs[0]):
                found.add(node.outputs[0].name)
    return found


def _is_magnified(analysis: Analysis, start: gs.Tensor) -> bool:
    def moved(tensor: gs.Tensor) -> list[gs.Tensor]:
        return [node.outputs[0] for node in tensor.outputs if has(node, Trait.REARRANGES)]

    def magnifies(node: gs.Node) -> bool:
        if node.op not in ("Add", "Sub"):
            return node.op in _DISCONTINUOUS or node.op == "IsInf" or has(node, Trait.COMPARES)
        offsets = (analysis.info(tensor).constant for tensor in node.inputs)
        is_rounding_error = node.op == "Sub" and any(tensor is start.inputs[0].inputs[0] for tensor in node.inputs)
        return is_rounding_error or any(
            values is not None and values.size == 1 and _largest(values) > _LARGEST_BIAS for values in offsets
        )

    return any(magnifies(node) for tensor in _search(start, moved) for node in tensor.outputs)

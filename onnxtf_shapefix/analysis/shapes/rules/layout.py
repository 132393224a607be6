"""Operators that read shapes, make tensors of a given shape, or rearrange elements."""

from __future__ import annotations

import numpy as np

from ....ir.model import numpy_type
from .. import expr as ex
from ..context import NodeContext, Result, UnknownError, positive_axis, require, rule, static, with_dim, with_length
from ..expr import Dim
from ..facts import ContradictionError
from ..info import MAX_SYMBOLIC_ELEMENTS, Info, Shape, of_constant, of_elements

_WEIGHT_ELEMENTS = 1 << 12


@rule("Shape")
def shape_of(context: NodeContext) -> Result:
    if context.info().shape is None:
        return (context.unknown(),)
    dims = context.shape()[context.attr("start", 0) : context.attr("end")]
    return of_elements(dims, [len(dims)], np.int64)


@rule("Size")
def size(context: NodeContext) -> Result:
    return () if context.info().shape is None else of_elements([ex.product(context.shape())], [], np.int64)


@rule("ConstantOfShape")
def constant_of_shape(context: NodeContext) -> Result:
    fill = context.attr("value").values.reshape(()) if context.attr("value") else np.zeros((), np.float32)
    if context.info().static_shape in (None, [None]):
        return Info(fill.dtype)
    shape = tuple(context.sizes(0))
    if context.may_fold(shape, fill.dtype):
        return of_constant(np.full(static(shape), fill))
    return Info(fill.dtype, shape, span=of_constant(fill).extremes())


@rule("Range")
def range_(context: NodeContext) -> Result:
    for index in range(3):
        constant = context.info(index).constant
        require(constant is None or constant.size == 1, f"operand {index} is not one number")
    operands = [_whole_number(context.info(index)) for index in range(3)]
    start, limit, step = operands
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        constants = [context.info(index).constant for index in range(3)]
        if any(constant is None for constant in constants):
            return (context.unknown(),)
        first, last, stride = (float(np.reshape(constant, ())) for constant in constants)  # type: ignore[arg-type]
        require(stride and np.isfinite([first, last, stride]).all(), "its step is 0, or it has no end")
        return (max(int(np.ceil((last - first) / stride)), 0),)
    count = context.facts.maximum(ex.ceil_div((limit - start) * (1 if step > 0 else -1), abs(step)), 0)
    dtype = context.info().dtype
    if isinstance(count, int) and count <= MAX_SYMBOLIC_ELEMENTS:
        return of_elements([start + step * index for index in range(count)], [count], dtype)
    ends = (start, start + (count - 1) * step)
    return Info(dtype, (count,), span=(ends if step > 0 else ends[::-1]) if dtype and dtype.kind == "i" else None)


def _whole_number(info: Info) -> Dim | None:
    if info.constant is not None:
        number = info.constant.item()
        return int(number) if float(number).is_integer() else None
    elements = info.elements()
    return elements[0] if elements and info.denominator == 1 else None


@rule("Reshape")
def reshape(context: NodeContext) -> Result:
    source = context.info().shape
    target = list(context.ints(1))
    inferred = target.index(-1) if -1 in target else None
    for axis, dim in enumerate(target):
        if dim == 0 and not context.attr("allowzero"):
            require(source is None or axis < len(source), "a 0 in its target copies an axis that is not there")
            target[axis] = context.unknown() if source is None else source[axis]
        elif isinstance(dim, int) and dim < 0 and axis != inferred:
            raise ContradictionError(f"the target {target} is not a shape")
        elif not context.facts.at_least(dim) and (axis != inferred or source is None):
            target[axis] = context.unknown()
    if source is None:
        return tuple(target)
    total = ex.product(source)
    if inferred is not None and target[inferred] == -1:
        rest = ex.product(with_dim(target, inferred))
        target[inferred] = context.unknown() if rest == 0 else context.facts.simplify(total // rest)
    context.facts.unify(total, ex.product(target))
    return _reshaped(context, tuple(target))


def _reshaped(context: NodeContext, shape: Shape) -> Info:
    return context.rearranged(shape, lambda values: values.reshape(static(shape)), keeps_all=True)


@rule("Flatten")
def flatten(context: NodeContext) -> Result:
    shape, axis = context.shape(), context.attr("axis", 1)
    return _reshaped(context, (ex.product(shape[:axis]), ex.product(shape[axis:])))


@rule("Squeeze")
def squeeze(context: NodeContext) -> Result:
    shape = context.shape()
    axes = context.axes(1, len(shape))
    if not axes:
        if not all(isinstance(dim, int) or context.facts.at_least(dim, 2) for dim in shape):
            raise UnknownError  # the rank itself depends on the sizes
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    for axis in axes:
        context.facts.unify(shape[axis], 1)
    return _reshaped(context, tuple(dim for axis, dim in enumerate(shape) if axis not in axes))


@rule("Unsqueeze")
def unsqueeze(context: NodeContext) -> Result:
    shape = list(context.shape())
    for axis in sorted(context.axes(1, len(shape) + len(context.static_ints(1))) or []):
        shape.insert(axis, 1)
    return _reshaped(context, tuple(shape))


def permutation(context: NodeContext) -> list[int]:
    rank = len(context.shape())
    order = [positive_axis(axis, rank) for axis in context.attr("perm", range(rank)[::-1])]
    require(sorted(order) == list(range(rank)), f"{order} is not a permutation of {rank} axes")
    return order


@rule("Transpose")
def transpose(context: NodeContext) -> Result:
    order = permutation(context)
    shape = tuple(context.shape()[axis] for axis in order)
    if (constant := context.info().constant) is not None and constant.ndim == 2 and constant.size > _WEIGHT_ELEMENTS:
        return shape  # folding it would store a tied weight twice
    return context.rearranged(shape, lambda values: values.transpose(order), keeps_all=True)


@rule("Expand")
def expand(context: NodeContext) -> Result:
    shape = context.broadcast(context.shape(), tuple(context.sizes(1)))
    return context.rearranged(shape, lambda values: np.broadcast_to(values, static(shape)), keeps_all=True)


@rule("Tile")
def tile(context: NodeContext) -> Result:
    repeats = with_length(context.sizes(1), len(context.shape()), "its repeats operand")
    shape = [dim * count for dim, count in zip(context.shape(), repeats, strict=True)]
    return context.rearranged(shape, lambda values: np.tile(values, static(repeats)), keeps_all=True)


@rule("Concat")
def concat(context: NodeContext) -> Result:
    # torch.cat accepts a rank-1 empty tensor among others, and so does onnxruntime.
    shapes = [shape for shape in context.shapes() if shape != (0,)] or context.shapes()
    axis = context.axis(rank=len(shapes[0]))
    shape = list(shapes[0])
    for other in shapes[1:]:
        require(len(other) == len(shape), "its inputs differ in rank")
        shape = [
            a + b if i == axis else context.facts.unify(a, b) for i, (a, b) in enumerate(zip(shape, other, strict=True))
        ]
    infos = [info for info in context.inputs if info]
    constants = [info.constant for info in infos if info.constant is not None]
    if len(constants) == len(shapes) == len(infos) and context.may_fold(shape):
        return of_constant(np.concatenate(constants, axis))
    dtype = infos[0].dtype
    if (
        len(shape) == 1
        and isinstance(shape[0], int)
        and shape[0] <= MAX_SYMBOLIC_ELEMENTS
        and dtype
        and dtype.kind == "i"
    ):
        return of_elements([item for index in range(len(infos)) for item in context.ints(index)], shape[:1], dtype)  # type: ignore[arg-type]
    return tuple(shape)


def split_sizes(context: NodeContext) -> list[Dim]:
    length, count = context.shape()[context.axis()], len(context.node.outputs)
    if context.has(1):
        return context.sizes(1)
    if context.attr("num_outputs") is None:
        return [length // count] * count
    chunk = ex.ceil_div(length, count)
    context.facts.require_at_least(length, chunk * (count - 1))
    return [*[chunk] * (count - 1), length - chunk * (count - 1)]


@rule("Split")
def split(context: NodeContext) -> Result:
    shape, axis, sizes = context.shape(), context.axis(), split_sizes(context)
    count = len(context.node.outputs)
    require(len(sizes) == count, f"it has {len(sizes)} sizes for {count} outputs")
    context.facts.unify(shape[axis], sum(sizes))

    def part(index: int) -> Info:
        return context.rearranged(
            with_dim(shape, axis, sizes[index]), lambda values: np.split(values, np.cumsum(static(sizes)), axis)[index]
        )

    return [part(index) for index in range(len(sizes))]


def pad_amounts(context: NodeContext) -> list[tuple[Dim, Dim]]:
    rank, pads = len(context.shape()), context.ints(1)
    axes = context.axes(3, rank) or range(rank)
    with_length(pads, 2 * len(axes), "its pads operand")
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [amounts.get(axis, (0, 0)) for axis in range(rank)]


@rule("Pad")
def pad(context: NodeContext) -> Result:
    shape = []
    for dim, (before, after) in zip(context.shape(), pad_amounts(context), strict=True):
        size = dim + before + after
        if ex.is_known(size):
            context.facts.require_at_least(size)
        if context.attr("mode") == "reflect":
            for amount in (before, after):
                if isinstance(amount, int) and amount > 0:
                    context.facts.require_at_least(dim, amount + 1)
        shape.append(size if context.facts.at_least(size) else context.unknown())
    return tuple(shape)


@rule("DepthToSpace", "SpaceToDepth")
def move_depth(context: NodeContext) -> Result:
    batch, channels, height, width = context.shape(rank=4)
    block = context.attr("blocksize")
    require(block > 0, "its block size is not positive")
    if context.node.op == "DepthToSpace":
        return batch, channels // block**2, height * block, width * block
    for dim in (height, width):
        context.facts.unify(dim, dim // block * block)
    return batch, channels * block**2, height // block, width // block


@rule("EyeLike")
def eye_like(context: NodeContext) -> Result:
    return Info(numpy_type(context.attr("dtype")) if context.attr("dtype") else context.info().dtype, context.shape())

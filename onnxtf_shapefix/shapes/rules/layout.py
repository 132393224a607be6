"""Operators that read shapes, make tensors of a given shape, or rearrange elements."""

from __future__ import annotations

import numpy as np

from ...ir.model import numpy_type
from .. import expr as ex
from ..context import Result, Site, UnknownError, positive_axis, rule, static, with_dim
from ..expr import Dim
from ..facts import ContradictionError
from ..info import MAX_SYMBOLIC_ELEMENTS, Info, Shape, of_constant, of_elements

_WEIGHT_ELEMENTS = 1 << 12


@rule("Shape")
def shape_of(site: Site) -> Result:
    if site.info().shape is None:
        return (site.unknown(),)
    dims = site.shape()[site.attr("start", 0) : site.attr("end")]
    return of_elements(dims, [len(dims)], np.int64)


@rule("Size")
def size(site: Site) -> Result:
    return () if site.info().shape is None else of_elements([ex.product(site.shape())], [], np.int64)


@rule("ConstantOfShape")
def constant_of_shape(site: Site) -> Result:
    fill = site.attr("value").values.reshape(()) if site.attr("value") else np.zeros((), np.float32)
    if site.info().static_shape in (None, [None]):
        return Info(fill.dtype)
    shape = tuple(site.sizes(0))
    if site.may_fold(shape, fill.dtype):
        return of_constant(np.full(static(shape), fill))
    return Info(fill.dtype, shape, span=of_constant(fill).extremes())


@rule("Range")
def range_(site: Site) -> Result:
    operands = [_whole_number(site.info(index)) for index in range(3)]
    start, limit, step = operands
    if start is None or limit is None or not isinstance(step, int) or step == 0:
        constants = [site.info(index).constant for index in range(3)]
        if any(constant is None for constant in constants):
            return (site.unknown(),)
        first, last, stride = (float(np.reshape(constant, ())) for constant in constants)  # type: ignore[arg-type]
        return (max(int(np.ceil((last - first) / stride)), 0),)
    count = site.facts.maximum(ex.ceil_div((limit - start) * (1 if step > 0 else -1), abs(step)), 0)
    dtype = site.info().dtype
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
def reshape(site: Site) -> Result:
    source = site.info().shape
    target = list(site.ints(1))
    inferred = target.index(-1) if -1 in target else None
    for axis, dim in enumerate(target):
        if dim == 0 and not site.attr("allowzero"):
            target[axis] = site.unknown() if source is None else source[axis]
        elif isinstance(dim, int) and dim < 0 and axis != inferred:
            raise ContradictionError(f"the target {target} is not a shape")
        elif not site.facts.at_least(dim) and (axis != inferred or source is None):
            target[axis] = site.unknown()
    if source is None:
        return tuple(target)
    total = ex.product(source)
    if inferred is not None and target[inferred] == -1:
        rest = ex.product(with_dim(target, inferred))
        target[inferred] = site.unknown() if rest == 0 else site.facts.simplify(total // rest)
    site.facts.unify(total, ex.product(target))
    return _reshaped(site, tuple(target))


def _reshaped(site: Site, shape: Shape) -> Info:
    return site.moved(shape, lambda values: values.reshape(static(shape)), keeps_all=True)


@rule("Flatten")
def flatten(site: Site) -> Result:
    shape, axis = site.shape(), site.attr("axis", 1)
    return _reshaped(site, (ex.product(shape[:axis]), ex.product(shape[axis:])))


@rule("Squeeze")
def squeeze(site: Site) -> Result:
    shape = site.shape()
    axes = site.axes(1, len(shape))
    if not axes:
        if not all(isinstance(dim, int) or site.facts.at_least(dim, 2) for dim in shape):
            raise UnknownError  # the rank itself depends on the sizes
        axes = [axis for axis, dim in enumerate(shape) if dim == 1]
    for axis in axes:
        site.facts.unify(shape[axis], 1)
    return _reshaped(site, tuple(dim for axis, dim in enumerate(shape) if axis not in axes))


@rule("Unsqueeze")
def unsqueeze(site: Site) -> Result:
    shape = list(site.shape())
    for axis in sorted(site.axes(1, len(shape) + len(site.static_ints(1))) or []):
        shape.insert(axis, 1)
    return _reshaped(site, tuple(shape))


def permutation(site: Site) -> list[int]:
    rank = len(site.shape())
    order = [positive_axis(axis, rank) for axis in site.attr("perm", range(rank)[::-1])]
    if sorted(order) != list(range(rank)):
        raise ContradictionError(f"{order} is not a permutation of {rank} axes")
    return order


@rule("Transpose")
def transpose(site: Site) -> Result:
    order = permutation(site)
    shape = tuple(site.shape()[axis] for axis in order)
    if (constant := site.info().constant) is not None and constant.ndim == 2 and constant.size > _WEIGHT_ELEMENTS:
        return shape  # folding it would store a tied weight twice
    return site.moved(shape, lambda values: values.transpose(order), keeps_all=True)


@rule("Expand")
def expand(site: Site) -> Result:
    shape = site.broadcast(site.shape(), tuple(site.sizes(1)))
    return site.moved(shape, lambda values: np.broadcast_to(values, static(shape)), keeps_all=True)


@rule("Tile")
def tile(site: Site) -> Result:
    repeats = site.sizes(1)
    shape = [dim * count for dim, count in zip(site.shape(), repeats, strict=True)]
    return site.moved(shape, lambda values: np.tile(values, static(repeats)), keeps_all=True)


@rule("Concat")
def concat(site: Site) -> Result:
    # torch.cat accepts a rank-1 empty tensor among others, and so does onnxruntime.
    shapes = [shape for shape in site.shapes() if shape != (0,)] or site.shapes()
    axis = site.axis(rank=len(shapes[0]))
    shape = list(shapes[0])
    for other in shapes[1:]:
        if len(other) != len(shape):
            raise ContradictionError("its inputs differ in rank")
        shape = [
            a + b if i == axis else site.facts.unify(a, b) for i, (a, b) in enumerate(zip(shape, other, strict=True))
        ]
    infos = [info for info in site.inputs if info]
    constants = [info.constant for info in infos if info.constant is not None]
    if len(constants) == len(shapes) == len(infos) and site.may_fold(shape):
        return of_constant(np.concatenate(constants, axis))
    dtype = infos[0].dtype
    if (
        len(shape) == 1
        and isinstance(shape[0], int)
        and shape[0] <= MAX_SYMBOLIC_ELEMENTS
        and dtype
        and dtype.kind == "i"
    ):
        return of_elements([item for index in range(len(infos)) for item in site.ints(index)], shape[:1], dtype)  # type: ignore[arg-type]
    return tuple(shape)


def split_sizes(site: Site) -> list[Dim]:
    length, count = site.shape()[site.axis()], len(site.node.outputs)
    if site.has(1):
        return site.sizes(1)
    if site.attr("num_outputs") is None:
        return [length // count] * count
    chunk = ex.ceil_div(length, count)
    site.facts.require_at_least(length, chunk * (count - 1))
    return [*[chunk] * (count - 1), length - chunk * (count - 1)]


@rule("Split")
def split(site: Site) -> Result:
    shape, axis, sizes = site.shape(), site.axis(), split_sizes(site)
    if len(sizes) != len(site.node.outputs):
        raise ContradictionError(f"it has {len(sizes)} sizes for {len(site.node.outputs)} outputs")
    site.facts.unify(shape[axis], sum(sizes))

    def part(index: int) -> Info:
        return site.moved(
            with_dim(shape, axis, sizes[index]), lambda values: np.split(values, np.cumsum(static(sizes)), axis)[index]
        )

    return [part(index) for index in range(len(sizes))]


def pad_amounts(site: Site) -> list[tuple[Dim, Dim]]:
    rank, pads = len(site.shape()), site.ints(1)
    axes = site.axes(3, rank) or range(rank)
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    return [amounts.get(axis, (0, 0)) for axis in range(rank)]


@rule("Pad")
def pad(site: Site) -> Result:
    shape = []
    for dim, (before, after) in zip(site.shape(), pad_amounts(site), strict=True):
        size = dim + before + after
        if ex.is_known(size):
            site.facts.require_at_least(size)
        if site.attr("mode") == "reflect":
            for amount in (before, after):
                if isinstance(amount, int) and amount > 0:
                    site.facts.require_at_least(dim, amount + 1)
        shape.append(size if site.facts.at_least(size) else site.unknown())
    return tuple(shape)


@rule("DepthToSpace", "SpaceToDepth")
def move_depth(site: Site) -> Result:
    batch, channels, height, width = site.shape()
    block = site.attr("blocksize")
    if site.node.op == "DepthToSpace":
        return batch, channels // block**2, height * block, width * block
    for dim in (height, width):
        site.facts.unify(dim, dim // block * block)
    return batch, channels * block**2, height // block, width // block


@rule("EyeLike")
def eye_like(site: Site) -> Result:
    return Info(numpy_type(site.attr("dtype")) if site.attr("dtype") else site.info().dtype, site.shape())

"""Small ONNX graphs written as nested calls, such as `op.Ceil(op.Div(x, 60.0))`, and packed into one model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

Sizes = Mapping[str, int]
# From a generator, a shape, the name of a flavour of values and the sizes of the dims, to values.
Draw = Callable[[np.random.Generator, tuple[int, ...], str, Sizes], np.ndarray]


@dataclass(frozen=True)
class Input:
    name: str
    dims: str  # such as "n 3 m"
    draw: Draw
    dtype: str = "float32"

    def shape(self, sizes: Sizes) -> tuple[Any, ...]:
        """A dim that has no size keeps its name."""
        return tuple(int(dim) if dim.isdigit() else sizes.get(dim, dim) for dim in self.dims.split())

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims.split()) if not dim.isdigit()]

    @property
    def longer(self) -> Input:
        return replace(self, name=f"longer_{self.name}") if self.dynamic_axes else self

    def lengthened(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(int(axis in self.dynamic_axes), 0) for axis in range(values.ndim)])

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Call:
    """An operand is a Call, an Input, None, or a constant: Python's floats are float32, and its ints int64."""

    op: str
    operands: tuple[Any, ...]
    attrs: dict[str, Any]
    domain: str = ""
    outputs: int = 1
    output: int = 0

    def each_of(self, outputs: int) -> list[Call]:
        return [replace(self, outputs=outputs, output=index) for index in range(outputs)]

    def walk(self) -> Iterator[Call | Input]:
        yield self
        for operand in self.operands:
            if isinstance(operand, Call):
                yield from operand.walk()
            elif isinstance(operand, Input):
                yield operand

    def __repr__(self) -> str:
        parts = [*map(_text, self.operands), *(f"{name}={_text(value)}" for name, value in self.attrs.items())]
        return f"{self.op}({', '.join(parts)})" + (f"[{self.output}]" if self.outputs > 1 else "")


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return str(value.tolist()) if value.size <= 5 else f"{value.dtype}{list(value.shape)}"
    return "..." if isinstance(value, onnx.GraphProto | onnx.TensorProto) else str(value)


@dataclass(frozen=True)
class Operators:
    domain: str = ""

    def __getattr__(self, name: str) -> Callable[..., Call]:
        return lambda *operands, **attrs: Call(name, operands, attrs, self.domain)


op, microsoft = Operators(), Operators("com.microsoft")


@dataclass(frozen=True)
class Family:
    """Cases that are run on the same feeds: one for each set of sizes in each flavour."""

    name: str
    cases: Sequence[Call]
    sizes: Sequence[Sizes]
    flavours: Sequence[str] = ("plain", "ties", "large")
    opset: int = 21
    rtol: float = 1e-4
    atol: float = 2e-6
    sums: bool = False  # terms may cancel, so atol grows with the largest value in the feed and the result


def inputs_of(cases: Sequence[Call]) -> list[Input]:
    return list(dict.fromkeys(part for case in cases for part in case.walk() if isinstance(part, Input)))


def pack(cases: Sequence[Call], opset: int, static_sizes: Sizes, sliced: bool = False) -> onnx.ModelProto:
    """One model, whose output `y<i>` is case i.

    If `sliced`, the model drops the first element along each dynamic axis of its inputs. That is how an empty tensor
    comes about inside a real model.
    """
    graph, numbers = onnx.GraphProto(name="cases"), itertools.count()

    def emit(operand: Any, name: str | None = None) -> str:
        if operand is None or isinstance(operand, Input):
            return operand.name if operand else ""
        name = name or f"t{next(numbers)}"
        if isinstance(operand, Call):
            results = [name if index == operand.output else f"{name}_{index}" for index in range(operand.outputs)]
            operands = [emit(inner) for inner in operand.operands]
            node = onnx.helper.make_node(operand.op, operands, results, name, domain=operand.domain, **operand.attrs)
            graph.node.append(node)
        else:
            values = np.asarray(operand)
            is_python_float = values.dtype == np.float64 and not isinstance(operand, np.ndarray | np.generic)
            graph.initializer.append(
                onnx.numpy_helper.from_array(np.float32(values) if is_python_float else values, name)
            )
        return name

    for source in inputs_of(cases):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(source.dtype))
        given = source.longer if sliced else source
        graph.input.append(onnx.helper.make_tensor_value_info(given.name, kind, given.shape(static_sizes)))
        if given is not source:
            axes = source.dynamic_axes
            emit(op.Slice(given, [1] * len(axes), [2**63 - 1] * len(axes), axes), source.name)
    for index, case in enumerate(cases):
        graph.output.add(name=emit(case, f"y{index}"))
    domains = {"": opset} | {node.domain: 1 for node in graph.node if node.domain}
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in domains.items()]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)

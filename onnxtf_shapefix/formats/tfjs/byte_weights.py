"""Weights in one byte each. TF.js turns bytes into floats as it loads them, but only with one scale for a tensor.

before   int8 weight -> Cast -> Sub(zero) -> Mul(scale) -> MatMul(x, .)      on every call
after    float32 weight, stored as those bytes -> MatMul(x, .)

A scale for each channel is applied to the result, which is far smaller than the weight:

after    MatMul(x, weight) -> Mul(., scales)        Gather(weight, ids) -> Mul(., Gather(scales, ids))
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from ...quantise.precision import affine_range, encode, encode_by_channel

_FLOAT = tf.float32.as_datatype_enum


@dataclass(frozen=True)
class ByteWeight:
    """Its values are `(codes - zero) * scale`."""

    codes: np.ndarray  # uint8
    zero: float
    scale: np.ndarray  # of the codes' rank; once the graph is edited, a single number
    is_exact: bool = True  # the model had these integers; nothing was rounded here


class WeightEditor:
    """Edits a legalised GraphDef, and the dict of its constants' values, in which some become ByteWeights."""

    def __init__(self, graph: Any, weights: dict[str, Any], outputs: Collection[str]) -> None:
        self.graph, self.weights, self.outputs = graph, weights, outputs
        self.nodes = {node.name: node for node in graph.node}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def store_as_bytes(self, may_round: Callable[[np.ndarray], bool]) -> None:
        for name, values in list(self.weights.items()):
            if name not in self.nodes or not isinstance(values, np.ndarray):
                continue  # in a function, or in blocks
            if values.dtype in (np.int8, np.uint8):
                low = int(np.iinfo(values.dtype).min)
                codes = values.view(np.uint8) ^ np.uint8(-low)
                self._keep_integers(name, ByteWeight(codes, -low, np.ones([1] * codes.ndim, np.float32)))
            elif may_round(values):
                self._round(name, values)
        self._drop_unread()

    def _keep_integers(self, name: str, weight: ByteWeight) -> None:
        casts: list[str] = []
        while (reader := self._only_reader(casts[-1] if casts else name)) and reader.op == "Cast":
            casts.append(reader.name)
        if not casts or self.nodes[casts[-1]].attr["DstT"].type != _FLOAT:
            return  # it is read as integers, which costs nothing on each call
        name, weight = self._absorb_readers(casts[-1], weight)
        if weight.scale.size > 1:
            if (
                axis := self._channel_axis(name, weight.codes.shape)
            ) is None or weight.scale.size != weight.scale.shape[axis]:
                name = self._follow_with_scales(self.nodes[name], self._add_constant(f"{name}/scales", weight.scale))
            else:
                self._scale_results(name, weight.scale)
            weight = replace(weight, scale=np.ones([], np.float32))
        self._make_constant(name, weight)

    def _round(self, name: str, values: np.ndarray) -> None:
        while (reader := self._only_reader(name)) and (move := self._movement(reader)):
            name, values = reader.name, move(values)
        if (axis := self._channel_axis(name, values.shape)) is None:
            weight = by_tensor(values)
        else:
            codes, scales = encode_by_channel(values, (axis,))
            self._scale_results(name, scales)
            weight = ByteWeight(codes, 128, np.ones([], np.float32), is_exact=False)
        self._make_constant(name, weight)

    def _only_reader(self, name: str) -> Any:
        readers = self.readers[name]
        is_alone = len(readers) == 1 and readers[0].input[0] == name and readers[0].name not in self.outputs
        return readers[0] if is_alone else None

    def _absorb_readers(self, name: str, weight: ByteWeight) -> tuple[str, ByteWeight]:
        while reader := self._only_reader(name):
            operand = self._value(reader.input[1]) if len(reader.input) == 2 else None
            move, is_unscaled = self._movement(reader), bool((weight.scale == 1).all())
            if operand is None:
                break
            fits = operand.ndim <= weight.codes.ndim and all(
                size in (1, own) for size, own in zip(operand.shape[::-1], weight.codes.shape[::-1], strict=False)
            )
            if reader.op == "Sub" and fits and is_unscaled and (operand == operand.flat[0]).all():
                weight = replace(weight, zero=weight.zero + float(operand.flat[0]))
            elif reader.op == "Mul" and fits:
                weight = replace(weight, scale=weight.scale * operand)
            elif move and reader.op != "Reshape":
                weight = replace(weight, codes=move(weight.codes), scale=move(weight.scale))
            elif move and weight.scale.size == 1:
                codes = move(weight.codes)
                weight = replace(weight, codes=codes, scale=weight.scale.reshape([1] * codes.ndim))
            else:
                break
            name = reader.name
        return name, weight

    def _movement(self, node: Any) -> Callable[[np.ndarray], np.ndarray] | None:
        """What the node does to its first operand, if it only moves the elements."""
        how = self._value(node.input[1]) if node.op in ("Transpose", "ExpandDims", "Reshape") else None
        if how is None:
            return None
        move: Any = {"Transpose": np.transpose, "ExpandDims": np.expand_dims, "Reshape": np.reshape}[node.op]
        return lambda values: move(values, how.tolist())

    def _value(self, name: str) -> np.ndarray | None:
        """Of a constant, seen through the casts and reshapes that prepare a scale or a zero point."""
        node, values = self.nodes.get(name), self.weights.get(name)
        if node is None or values is not None:
            return values if isinstance(values, np.ndarray) else None
        if (
            node.op == "Cast"
            and node.attr["DstT"].type == _FLOAT
            and (source := self._value(node.input[0])) is not None
        ):
            return source.astype(np.float32)
        move = self._movement(node)
        return move(source) if move and (source := self._value(node.input[0])) is not None else None

    def _channel_axis(self, name: str, shape: tuple[int, ...]) -> int | None:
        """The one axis along which every reader's result may be scaled in the weight's place."""
        axes: set[int | None] = set()
        for reader in self.readers[name]:
            place = [index for index, operand in enumerate(reader.input) if operand == name]
            if reader.op == "MatMul" and place == [1]:
                axes.add(0 if "transpose_b" in reader.attr and reader.attr["transpose_b"].b else 1)
            elif reader.op == "Conv2D" and place == [1]:
                axes.add(3)
            elif reader.op == "DepthwiseConv2dNative" and place == [1] and shape[3] == 1:
                axes.add(2)
            elif reader.op == "GatherV2" and place == [0] and len(shape) == 2:
                axis = self._value(reader.input[2])
                axes.add(None if axis is None else int(axis) % 2)
            else:
                axes.add(None)
        return axes.pop() if len(axes) == 1 else None

    def _scale_results(self, name: str, scales: np.ndarray) -> None:
        for reader in list(self.readers[name]):
            if reader.op == "GatherV2":
                lookup = self._add_node(f"{reader.name}/scales", reader)
                lookup.input[0] = self._add_constant(f"{name}/scale_table", scales)
                self._follow_with_scales(reader, lookup.name)
            else:
                self._follow_with_scales(reader, self._add_constant(f"{name}/scales", scales.reshape(-1)))

    def _follow_with_scales(self, node: Any, scales: str) -> str:
        """The node becomes a Mul, so that its readers need no change. Returns the name of what it was."""
        unscaled = self._add_node(f"{node.name}/unscaled", node)
        for name in unscaled.input:
            self.readers[name] = [unscaled if reader is node else reader for reader in self.readers[name]]
        node.op, node.input[:] = "Mul", [unscaled.name, scales]
        node.attr.clear()
        node.attr["T"].type = _FLOAT
        return str(unscaled.name)

    def _add_node(self, name: str, like: Any = None) -> Any:
        node = self.nodes[name] = self.graph.node.add()
        if like is not None:
            node.CopyFrom(like)
        node.name = name
        return node

    def _add_constant(self, name: str, values: np.ndarray) -> str:
        if name not in self.nodes:
            self._make_constant(self._add_node(name).name, values)
        return name

    def _make_constant(self, name: str, values: np.ndarray | ByteWeight) -> None:
        node = self.nodes[name]
        node.op, node.input[:], self.weights[name] = "Const", [], values
        node.attr.clear()
        node.attr["dtype"].type = _FLOAT

    def _drop_unread(self) -> None:
        live, pending = set(), [*self.outputs]
        while pending:
            if (name := pending.pop()) not in live:
                live.add(name)
                pending += [operand.split(":")[0] for operand in self.nodes[name].input]
        for index in reversed(range(len(self.graph.node))):
            if (name := self.graph.node[index].name) not in live:
                del self.graph.node[index]
                self.weights.pop(name, None)


def by_tensor(values: np.ndarray) -> ByteWeight:
    low, step = affine_range(values)
    return ByteWeight(encode(values, "uint8"), -low / step, np.array(step), is_exact=False)

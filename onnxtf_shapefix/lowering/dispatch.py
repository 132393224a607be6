"""Walk an ONNX graph, and hand each node to its lowering or to onnx2tf's handler."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import onnx_graphsurgeon as gs
import tensorflow as tf

from ..analysis.shapes import expr as ex
from ..analysis.shapes.context import UnknownError
from ..analysis.shapes.info import Info
from ..errors import ConversionError, InternalError, brief
from ..ir.model import describe
from ..ir.operators import Trait, has, key_of
from . import overflow, portable
from .emptiness import result_value, tracking_empty_tensors
from .forms import refused_form
from .guards import guard, keep_guard
from .handlers import lower_with_handler, replacements_for
from .op import LOWERINGS, Op, UnsupportedError
from .scope import LazyTensor, Order, Scope

_SCOPE_NAME = re.compile(r"onnx_node_(\d+)")


def lower_graph(scope: Scope, graph: gs.Graph, inputs: Sequence[LazyTensor] = ()) -> list[LazyTensor]:
    analysis = scope.analysis
    for tensor, value in zip(graph.inputs, inputs, strict=True):
        scope.define(tensor, value)
    facts = analysis.facts if graph is analysis.model.graph else analysis.graph_facts.get(id(graph))
    checked = guard(scope, graph, facts)
    for node in graph.nodes:
        infos = [analysis.info(tensor) for tensor in node.outputs]
        # Shape arithmetic and constants are made on demand, from the analysis.
        if node.op != "Identity" and all(scope.computes(info) or info.constant is not None for info in infos):
            continue
        try:
            with tf.name_scope(f"onnx_node_{scope.number(node)}"), tracking_empty_tensors(scope, node):
                _lower_node(scope, node, infos)
        except (ConversionError, MemoryError):
            raise
        except UnknownError:
            raise _refusal(node, "it needs a rank, axes or steps that are known only at run time") from None
        except UnsupportedError as error:
            raise _refusal(node, str(error)) from None
        except Exception as error:
            raise InternalError(
                f"converting {describe(node)} crashed ({type(error).__name__}: {brief(error)})"
            ) from error
    return keep_guard(scope, checked, [result_value(scope, tensor) for tensor in graph.outputs])


def node_number(tensorflow_name: str) -> int | None:
    """Which ONNX node, in the order of `all_nodes`, a TensorFlow operation was made for."""
    numbers = _SCOPE_NAME.findall(tensorflow_name)
    return int(numbers[-1]) if numbers else None


def _refusal(node: gs.Node, reason: str) -> ConversionError:
    return ConversionError(f"{describe(node)} cannot be converted: {reason}. Export the model without that form of it.")


def _lower_node(scope: Scope, node: gs.Node, infos: list[Info]) -> None:
    op = Op(node, scope)
    if form := refused_form(scope.analysis, node, op.target.capabilities):
        raise UnsupportedError(f"this runtime has no {form}")
    convert = lower_with_handler if replacements_for(op) else LOWERINGS.get(key_of(node), lower_with_handler)
    op.layout = None if replacements_for(op) else _pending_layout(op)
    results = convert(op)
    results = results if isinstance(results, list) else [results]
    for tensor, info, result in zip(node.outputs, infos, results, strict=False):
        if tensor.name and result is not None:
            value = result if isinstance(result, LazyTensor) else LazyTensor(result, op.layout)
            if node.name in scope.precautions.checked_for_overflow:
                value = overflow.checked(op, convert, value)
            scope.define(tensor, _conform(scope, value, info))


def _pending_layout(op: Op) -> Order | None:
    if not has(op.node, Trait.ANY_LAYOUT) or op.result.shape is None:
        return None
    layouts = set()
    for index in filter(op.has, range(len(op.node.inputs))):
        info = op.context.info(index)
        if op.node.op in ("BatchNormalization", "Split") and index:
            continue
        if info.shape is None:
            return None
        if op.value(index).array is None and (ex.product(info.shape) != 1 or op.value(index).order):
            layouts.add(op.value(index).order if len(info.shape) == len(op.result.shape) else None)
    return layouts.pop() if len(layouts) == 1 else None


def _conform(scope: Scope, value: LazyTensor, info: Info) -> LazyTensor:
    """Give a result the type and the static dims that the analysis found."""
    tensor: Any = value.source
    if value.array is not None:
        return value
    if info.dtype is not None:
        tensor = portable.cast(tensor, scope.target.working_dtype(info.dtype))
    if (shape := info.static_shape) is not None:
        tensor.set_shape([shape[value.order.index(axis)] for axis in range(len(shape))] if value.order else shape)
    return value if tensor is value.source else LazyTensor(tensor, value.order)

"""Stop a replaced state at the last real token of a padded chunk.

    before   window [1, 64, 3 + fresh] -> Slice [-3:] -> state      keys^T [8, fresh] @ values [fresh, 8] -> state
    after    window -> shifted right by the padding -> Slice        zeros for the padding in both -> MatMul

The model is causal, so padding cannot reach a real token. It reaches a state only where a tensor loses its axis of
tokens, and the operand of each such node is edited. A Pad of zeros up to a whole number of blocks is such a place too:
what follows it already takes zeros to mean "no token".
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import Flow
from ...analysis.shapes import expr as ex
from ...ir.builder import Builder, Value
from ...ir.model import operand
from .step import FRESH, Step, operands

_SUMS = ("Einsum", "Gemm", "MatMul", "ReduceSum")


class Remedy(Enum):
    ZERO = auto()  # put zeros in the place of the padding
    SHIFT = auto()  # move the last real token to the end
    STOP = auto()  # let a loop over the tokens keep its state from the first padding on


@dataclass(frozen=True)
class Edit:
    remedy: Remedy
    operand: int = 0
    axis: int = 0


def plan_edits(step: Step) -> dict[str, list[Edit]] | None:
    """The edits for each node, by its name. None if padding reaches a state in a way that has no remedy."""
    states = [tensor for tensor in step.model.graph.outputs if tensor.name in step.states.values()]
    if not states:
        return {}
    flow = Flow(step.analysis)
    before_a_state = flow.upstream(states)
    # A loop may also read tensors, such as queries, that reach only its other results.
    may_reach = step.data & flow.upstream(states, lambda node, index: True).keys()
    edits: dict[str, list[Edit]] = {}
    in_blocks: set[str] = set()  # tensors that follow a Pad to whole blocks
    for node in step.model.graph.nodes:
        results = [t for t in node.outputs if t.name in before_a_state and t.name in step.data]
        read = [t for t in operands(node) if t.name in may_reach and _has_tokens(step, t)]
        if not results or not read:
            continue
        if (axis := _axis_padded_to_blocks(step, node)) is not None:
            edits[node.name] = [Edit(Remedy.ZERO, 0, axis)]
            in_blocks.add(results[0].name)
        elif all(tensor.name in in_blocks for tensor in read):
            in_blocks.update(tensor.name for tensor in node.outputs if _is_in_blocks(step, tensor))
        elif not all(_has_tokens(step, tensor) for tensor in results) or node.op in ("Loop", "Scan"):
            if not (found := _edits_of(step, node)):
                return None
            edits[node.name] = found
    return edits


def _has_tokens(step: Step, tensor: gs.Tensor) -> bool:
    """Whether its shape depends on the number of new tokens, or may."""
    if step.analysis.info(tensor).shape is None:
        return True
    return any(str(FRESH) in ex.symbols(dim) or not ex.is_known(dim) for dim in step.shape(tensor))


def _is_in_blocks(step: Step, tensor: gs.Tensor) -> bool:
    """Whether it has not been cut back to the tokens yet."""
    dynamic = [dim for dim in step.shape(tensor) if not isinstance(dim, int)]
    return not dynamic or any(dim != FRESH for dim in dynamic)


def _token_axes(step: Step, tensor: gs.Tensor) -> list[int]:
    """The axes that end in the new tokens, after a fixed number of other entries."""
    return [axis for axis, dim in enumerate(step.shape(tensor)) if isinstance(dim - FRESH, int)]


def _axis_padded_to_blocks(step: Step, node: gs.Node) -> int | None:
    if node.op != "Pad" or node.attrs.get("mode", "constant") != "constant":
        return None
    filling = np.zeros(1) if (given := operand(node, 2)) is None else step.analysis.info(given).constant
    before, after = (step.analysis.info(tensor).shape or () for tensor in (node.inputs[0], node.outputs[0]))
    if filling is None or filling.any() or FRESH not in step.shape(node.inputs[0]) or len(after) != len(before):
        return None
    axis = step.shape(node.inputs[0]).index(FRESH)
    return None if isinstance(after[axis], int) or isinstance(after[axis] - before[axis], int) else axis


def _edits_of(step: Step, node: gs.Node) -> list[Edit]:
    if node.op in _SUMS:
        shapes = {index: step.shape(t) for index, t in enumerate(node.inputs) if t.name and _has_tokens(step, t)}
        is_plain = all(shape and all(isinstance(d, int) or d == FRESH for d in shape) for shape in shapes.values())
        places = [(index, axis) for index, shape in shapes.items() for axis, dim in enumerate(shape) if dim == FRESH]
        return [Edit(Remedy.ZERO, index, axis) for index, axis in places if is_plain]
    if node.op == "Loop":
        return [Edit(Remedy.STOP)] if node.inputs[0].name and step.elements(node.inputs[0]) == [FRESH] else []
    if node.op == "Scan":
        is_forward = not any(node.attrs.get("scan_input_directions", ()))
        axis = node.attrs.get("scan_input_axes", [0])[-1]
        shape = step.shape(node.inputs[-1])
        return [Edit(Remedy.STOP)] if is_forward and shape and shape[axis] == FRESH else []
    if node.op in ("Slice", "Gather") and len(axes := _token_axes(step, node.inputs[0])) == 1:
        return [Edit(Remedy.SHIFT, 0, axes[0])] if _counts_from_the_end(step, node, axes[0]) else []
    return []


def _counts_from_the_end(step: Step, node: gs.Node, axis: int) -> bool:
    places, rank = step.elements(node.inputs[1]), len(step.shape(node.inputs[0]))
    if node.op == "Slice":
        axes = range(len(places)) if (given := operand(node, 3)) is None else step.elements(given)
        places = [start for start, own in zip(places, axes, strict=False) if own in (axis, axis - rank)]
    return bool(places) and all(at < 0 if isinstance(at, int) else isinstance(at - FRESH, int) for at in places)


def apply_edit(builder: Builder, node: gs.Node, edit: Edit, shape: list[int], dtype: np.dtype, is_real: Value) -> None:
    """Edit a node of a signature. `shape` and `dtype` are its operand's, and `is_real` is a bool for each token."""
    if edit.remedy is Remedy.STOP:
        return _stop_loop(builder, node, is_real)
    values, size = node.inputs[edit.operand], shape[edit.axis]
    if edit.remedy is Remedy.ZERO:
        along_axis = builder.reshape(is_real, [size if axis == edit.axis else 1 for axis in range(len(shape))])
        node.inputs[edit.operand] = builder.op("Where", along_axis, values, np.zeros([], dtype))
    else:
        padding = builder.once("padding", lambda: builder.reduce("ReduceSum", builder.cast(~is_real, np.float32), [0]))
        places = builder.cast(builder.maximum(np.arange(size, dtype=np.float32) - padding, 0.0), np.int32)
        node.inputs[edit.operand] = builder.op("Gather", values, places, axis=edit.axis)
    return None


def _stop_loop(builder: Builder, node: gs.Node, is_real: Value) -> None:
    """Let each carried value become Where(the token is real, new, old)."""
    body, inner = node.attrs["body"], Builder(builder.model, builder.prefix)
    if node.op == "Loop":
        goes_on = inner.op("Gather", is_real, body.inputs[0])
        carried = list(enumerate(body.inputs[2:], 1))
    else:
        carried = list(enumerate(body.inputs[: len(body.inputs) - node.attrs["num_scan_inputs"]]))
        goes_on = gs.Variable(builder.model.tensor_names.claim("is_real"), np.dtype(bool), [])
        node.inputs.append(is_real.tensor)
        body.inputs = [*body.inputs, goes_on]
        node.attrs["num_scan_inputs"] += 1
        for name in {"scan_input_axes", "scan_input_directions"} & set(node.attrs):
            node.attrs[name] = [*node.attrs[name], 0]
    for position, old in carried:
        new = body.outputs[position]
        kept = body.outputs[position] = inner.op("Where", goes_on, new, old)
        kept.dtype, kept.shape = new.dtype, new.shape
    body.nodes = [*body.nodes, *inner.nodes]

"""Changes to a model's interface that the user asks for: fixed sizes, freed axes, and cuts."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_graphsurgeon as gs

from ..errors import BadInputError
from .model import Model, all_graphs

Axis = tuple[str, int]  # of an input


def unknown_name(kind: str, name: str, known: Iterable[str]) -> BadInputError:
    names = list(known)
    listing = ", ".join(map(repr, names[:30])) + ", ..." * (len(names) > 30)
    return BadInputError(f"the model has no {kind} named {name!r}. It has: {listing or 'none'}.")


def find_input(model: Model, name: str) -> gs.Variable:
    for tensor in model.graph.inputs:
        if tensor.name == name:
            return tensor
    raise unknown_name("input", name, (tensor.name for tensor in model.graph.inputs))


def parse_dynamic(model: Model, requests: Sequence[str]) -> dict[Axis, str]:
    """From "INPUT:AXIS=DIM" to {(input, axis): dim}."""
    axes = {}
    for request in requests:
        if not (match := re.fullmatch(r"(.+):(-?\d+)=([^\W\d]\w*)", request, re.DOTALL)):
            raise BadInputError(f"--dynamic {request!r} is not INPUT:AXIS=DIM, as in input_ids:1=seq.")
        rank, axis = len(find_input(model, match[1]).shape or ()), int(match[2])
        if not -rank <= axis < rank:
            raise BadInputError(f"--dynamic {request}: axis {axis} is out of range, as {match[1]!r} has {rank} axes.")
        axes[match[1], axis % rank] = match[3]
    return axes


def resize_static_axes(model: Model, shapes: Mapping[str, Sequence[int]], freed: Collection[Axis]) -> list[Axis]:
    """-ois on a static axis means the same graph on inputs of another size. Gives the axes that changed."""
    changed = []
    for name, shape in shapes.items():
        tensor = find_input(model, name)
        if tensor.shape is not None and len(shape) != len(tensor.shape):
            raise BadInputError(
                f"-ois gives {name!r} the shape {list(shape)}, but it is declared {tensor.shape}. "
                f"Give {len(tensor.shape)} sizes."
            )
        for axis, (old, new) in enumerate(zip(tensor.shape or (), shape, strict=False)):
            if isinstance(old, int) and new > 0 and old != new and (name, axis) not in freed:
                tensor.shape[axis] = new
                changed.append((name, axis))
    for graph in all_graphs(model.graph) if changed else ():
        for tensor in (*graph.outputs, *(graph.inputs if graph is not model.graph else ())):
            if tensor not in model.graph.inputs and isinstance(tensor, gs.Variable):
                tensor.shape = tensor.shape and [None] * len(tensor.shape)
    return changed


def fix_sizes(
    model: Model, batch_size: int | None, shapes: Mapping[str, Sequence[int]], freed: Collection[Axis] = ()
) -> None:
    """-b and -ois. A dim that is fixed in one input is fixed in all that share its name. Freed axes are left."""
    pinned: dict[str, int] = {}
    for name, given in shapes.items():
        tensor, shape = find_input(model, name), [-1 if (name, axis) in freed else n for axis, n in enumerate(given)]
        declared = [None] * len(shape) if tensor.shape is None else tensor.shape
        pinned |= {old: new for old, new in zip(declared, shape, strict=True) if isinstance(old, str) and new >= 0}
        tensor.shape = [new if new >= 0 else old for old, new in zip(declared, shape, strict=True)]
    for tensor in model.graph.inputs:
        if batch_size and tensor.shape and not isinstance(first := tensor.shape[0], int):
            tensor.shape = [pinned.setdefault(first, batch_size) if first else batch_size, *tensor.shape[1:]]
    for tensor in model.graph.inputs:
        tensor.shape = tensor.shape and [pinned.get(dim, dim) for dim in tensor.shape]


def find_tensors(model: Model, names: Sequence[str]) -> list[gs.Variable]:
    """Tensors of the main graph, by their own names or by those of the nodes that make them."""
    known = {node.name: node.outputs[0] for node in model.graph.nodes}
    known |= {
        t.name: t for t in (*model.graph.inputs, *(t for node in model.graph.nodes for t in node.outputs)) if t.name
    }
    for name in names:
        if name not in known:
            raise unknown_name("tensor", name, (t.name for node in model.graph.nodes for t in node.outputs))
    return [known[name] for name in dict.fromkeys(names)]


def cut(model: Model, inputs: Sequence[gs.Variable], outputs: Sequence[gs.Variable]) -> None:
    """Keep what lies between these tensors, and those of the old inputs that it still needs."""
    graph = model.graph
    for tensor in inputs:
        for node in list(tensor.inputs):
            node.outputs[[t.name for t in node.outputs].index(tensor.name)] = model.variable("unused")
    graph.inputs = [*(tensor for tensor in inputs if tensor not in graph.inputs), *graph.inputs]
    graph.outputs = list(outputs or graph.outputs)
    graph.cleanup()
    graph.inputs = [tensor for tensor in graph.inputs if tensor.outputs or tensor in graph.outputs]

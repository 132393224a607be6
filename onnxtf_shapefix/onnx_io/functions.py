"""Inline a model's local functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner

from ..errors import BadInputError
from ..ir.limits import MAX_NESTING
from ..ir.operators import MICROSOFT

_Key = tuple[str, str, str]  # domain, name, overload
# Some exporters attach a body to these, which takes one token at a time. They have a faster expansion of their own.
_OPERATORS = {(MICROSOFT, "LinearAttention")}


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each call by its function's body, with the defaults of the attributes that it leaves out.

    onnx's inliner ignores defaults. Whether a call inside a function leaves an attribute out may depend on the call
    of that function, so callers are inlined before what they call.
    """
    for function in [f for f in proto.functions if (f.domain, f.name) in _OPERATORS]:
        proto.functions.remove(function)
    while any(function.attribute_proto for function in proto.functions):
        _add_defaults(proto)
        called = {(node.domain, node.op_type) for function in proto.functions for node in _nodes(function.node)}
        outermost = [(f.domain, f.name) for f in proto.functions if (f.domain, f.name) not in called]
        inlined = onnx.inliner.inline_selected_functions(proto, outermost)
        if len(inlined.functions) == len(proto.functions):
            break
        proto = inlined
    return onnx.inliner.inline_local_functions(proto) if proto.functions else proto


def inlined_node_count(proto: onnx.ModelProto) -> int:
    """Count the nodes that inlining would give. A few nested functions can expand to billions."""
    functions, counts = _by_key(proto), dict[_Key, int]()

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise BadInputError(f"the model's functions call themselves, or nest more than {MAX_NESTING} deep.")
        total = 0
        for key in map(_callee, _nodes(nodes)):
            if key in functions and key not in counts:
                counts[key] = count(functions[key].node, depth + 1)
            total += counts.get(key, 1)
        return total

    return count(proto.graph.node, 0)


def _add_defaults(proto: onnx.ModelProto) -> None:
    functions = _by_key(proto)
    for node in _nodes(proto.graph.node):
        if function := functions.get(_callee(node)):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(default for default in function.attribute_proto if default.name not in given)


def _by_key(proto: onnx.ModelProto) -> dict[_Key, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in proto.functions}


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield these nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g.node)

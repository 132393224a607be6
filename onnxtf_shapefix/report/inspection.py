"""The analysis as plain data: which nodes depend on a dynamic dim, and how."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_graphsurgeon as gs

from ..analysis.decoder import find_decoder
from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis, requirements_of
from ..analysis.shapes.context import UnknownError
from ..analysis.shapes.expr import Dim
from ..analysis.shapes.facts import Constraint
from ..analysis.shapes.rules.indexing import slice_cuts
from ..ir.model import all_nodes
from ..passes.shape_operands import SHAPE_OPS
from ..passes.unfreeze.repair import Repair
from ..results import Finding, Inspection, TensorSpec

_LONGEST_FORMULA = 200  # in characters. A longer one tells its reader nothing


def describe_model(path: Path, nodes: int, analysis: Analysis, repair: Repair) -> Inspection:
    graph, dependent = analysis.model.graph, analysis.dependent_dims()
    decoder = find_decoder(analysis)
    purposes = decoder.purposes if decoder else {}
    continued = {output: state for state, output in decoder.pairs().items()} if decoder else {}

    def show(dim: Dim) -> int | str:
        try:
            dim = ex.substitute(dim, dependent)
        except ZeroDivisionError:
            return "?"
        if isinstance(dim, int):
            return dim
        return str(dim) if ex.is_known(dim) and len(str(dim)) <= _LONGEST_FORMULA else "?"

    def spec(tensor: gs.Tensor) -> TensorSpec:
        info = analysis.info(tensor)
        return TensorSpec(
            tensor.name,
            str(info.dtype),
            None if info.shape is None else [show(dim) for dim in info.shape],
            purposes.get(tensor.name),
            continued.get(tensor.name),
        )

    relations = [f"{name} == {value}" for name, value in dependent.items()]
    relations += [
        str(Constraint(e, True))
        for c in analysis.relations
        if isinstance(e := ex.substitute(c.excess, dependent), ex.Expr)
    ]
    bounds = [str(constraint) for constraint in analysis.requirements if not constraint.equality]
    inner = [c for facts in analysis.graph_facts.values() for c in requirements_of(facts) if c.is_upper_bound]
    bounds += [f"{constraint} (in a subgraph)" for constraint in inner]
    findings = [found for node in all_nodes(graph) if (found := _finding(analysis, node, show))]
    return Inspection(
        str(path), nodes, [spec(t) for t in graph.inputs], [spec(t) for t in graph.outputs], list(analysis.dims.places),
        list(dict.fromkeys(bounds)), list(dict.fromkeys(relations)), findings, repair.repaired + repair.undecided,
        repair.traced, [*repair.notes, *filter(None, [repair.problem])], assumptions=repair.assumptions,
    )  # fmt: skip


def _finding(analysis: Analysis, node: gs.Node, show: Callable[[Dim], int | str]) -> Finding | None:
    infos = (
        [analysis.info(tensor) for tensor in (node.inputs[0], *node.outputs)]
        if node.op in SHAPE_OPS and not node.domain
        else []
    )
    # Slices of shape tensors are shape arithmetic, and static by this test.
    if all(info.shape is not None and all(isinstance(dim, int) for dim in info.shape) for info in infos):
        if not infos or infos[1].value is not None or not any(analysis.info(t).is_symbolic for t in node.inputs[1:]):
            return None

    def listed(dims: Sequence[Dim] | None) -> str:
        return "?" if dims is None else f"[{', '.join(str(show(dim)) for dim in dims)}]"

    source, context = listed(infos[0].shape), analysis.context(node)
    try:
        if node.op == "Reshape":
            return Finding(node.name, node.op, f"{source} -> {listed(infos[1].shape)}")
        if node.op == "Split":
            sizes = [info.shape[context.axis()] for info in infos[1:] if info.shape]
            return Finding(node.name, node.op, f"{source} into {listed(sizes)} on axis {context.axis()}")
        parts = [":"] * len(context.shape())
        for cut in slice_cuts(context):
            stop = show(cut.start + cut.length * cut.step)
            parts[cut.axis] = f"{show(cut.start)}:{'' if stop == -1 else stop}" + f":{cut.step}" * (cut.step != 1)
        return Finding(node.name, node.op, f"{source} at [{', '.join(parts)}]")
    except (UnknownError, ArithmeticError, LookupError, ValueError):
        return Finding(node.name, node.op, f"{source} -> {listed(infos[1].shape)}")

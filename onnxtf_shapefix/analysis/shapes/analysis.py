"""Run the rules over a model until nothing new is learnt."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs

from ...errors import InternalError, ShapefixError, brief
from ...ir.model import Model, describe
from ...ir.operators import operator_of
from . import expr as ex
from . import generic, rules  # noqa: F401  (importing the rules registers them)
from .context import NodeContext, Result, UnknownError
from .dims import InputDims, input_dims
from .expr import Dim
from .facts import Constraint, ContradictionError, Facts, reduced, solve
from .info import Info, of_constant, of_elements

# Later passes only make expressions plainer, so stopping early is safe.
_REFINING_PASSES = 4
# Such formulas double with each join of two paths, and nothing can be computed from them in advance.
_MOST_DATA_ATOMS = 5


@dataclass
class Analysis:
    model: Model
    dims: InputDims
    facts: Facts
    infos: dict[str, Info] = field(default_factory=dict)
    node_facts: dict[str, Facts] = field(default_factory=dict)
    graph_facts: dict[int, Facts] = field(default_factory=dict)  # by id() of the subgraph
    contradictions: list[str] = field(default_factory=list)  # at nodes that always run
    unusual: set[Constraint] = field(default_factory=set)  # usual equalities that this model does not keep

    def info(self, tensor: gs.Tensor) -> Info:
        if tensor.name not in self.infos and isinstance(tensor, gs.Constant):
            self.infos[tensor.name] = of_constant(tensor.values)
        return self.infos.get(tensor.name) or Info()

    def context(self, node: gs.Node, facts: Facts | None = None) -> NodeContext:
        inputs = [self.info(tensor) if tensor.name else None for tensor in node.inputs]
        return NodeContext(node, inputs, facts or self.node_facts.get(node.name, self.facts), self.model.opset)

    @property
    def requirements(self) -> list[Constraint]:
        """The constraints on input dims without which the model fails."""
        return requirements_of(self.facts)

    @property
    def relations(self) -> list[Constraint]:
        """Equalities between input dims: those required, and those that hold unless a dim of 1 is broadcast."""
        declared = [(reduced(ex.symbol(name), formula), "") for name, formula in self.dims.formulas.items()]
        usual = [(self.facts.simplify(c.excess), c.node) for c in self.facts.usual if c not in self.unusual]
        found = [c for c in self.requirements if c.equality]
        found += [
            Constraint(e, True, node) for e, node in [*usual, *declared] if isinstance(e, ex.Expr) and ex.is_known(e)
        ]
        return list(dict.fromkeys(found))

    def dependent_dims(self) -> dict[str, Dim]:
        """The input dims that the relations express by others."""
        solved: dict[str, Dim] = {}
        for relation in self.relations:
            try:
                solution = solve(ex.substitute(relation.excess, solved), self.facts.order)
            except ZeroDivisionError:
                continue
            if solution and solution[0] in self.dims.places:
                name, value = solution
                solved = {key: ex.substitute(old, {name: value}) for key, old in solved.items()} | {name: value}
        return solved


def requirements_of(facts: Facts) -> list[Constraint]:
    """The known constraints of one graph, less each inequality that another implies."""
    known = [constraint for constraint in facts.constraints if ex.is_known(constraint.excess)]
    plain = Facts(facts.order)
    return [
        constraint
        for constraint in known
        if constraint.equality
        or not any(
            c is not constraint and not c.equality and plain.at_least(constraint.excess, c.excess) for c in known
        )
    ]


def analyse(model: Model, flags: Mapping[str, np.ndarray] | None = None) -> Analysis:
    """Infer every tensor's shape. `flags` gives values to inputs, so that only the path they select is analysed."""
    analysis = Analyser(model, input_dims(model.graph), flags or {}).run()
    if not _empties_a_dim(analysis):
        return analysis
    # Exporters often give the mask the name of the ids' length, though it also covers the cache.
    shared = frozenset(name for name, places in analysis.dims.places.items() if all(axis for _, axis in places))
    unshared = Analyser(model, input_dims(model.graph, shared), flags or {}).run()
    if not _empties_a_dim(unshared):
        return unshared
    # The names are right, so a 1 really is broadcast: a square causal mask fits a cache only for one new token.
    analysis.unusual = set(analysis.facts.usual)
    for constraint in sorted(analysis.facts.usual, key=lambda usual: -len(ex.symbols(usual.excess))):
        analysis.unusual.discard(constraint)
        if _empties_a_dim(analysis):
            analysis.unusual.add(constraint)
    return unshared if _empties_a_dim(analysis) else analysis


def _empties_a_dim(analysis: Analysis) -> bool:
    return any(value == 0 for value in analysis.dependent_dims().values())


def _shortened(dim: Dim) -> Dim:
    """Replace a long formula of data-dependent lengths by a symbol, which is the same wherever it occurs."""
    if len(ex.atoms(dim)) <= _MOST_DATA_ATOMS or ex.is_known(dim):
        return dim
    return ex.symbol(f"{ex.UNKNOWN}:length:{hashlib.sha256(str(dim).encode()).hexdigest()[:16]}")


def _why_malformed(context: NodeContext, error: Exception) -> str:
    """Say what is wrong with a node whose rule raised. If neither the rule nor onnx can tell, the bug is ours."""
    if isinstance(error, ContradictionError | ex.ZeroDimError):
        return str(error)
    if reason := generic.rejection_by_onnx(context):
        return reason
    raise InternalError(
        f"working out the shapes of {describe(context.node)} crashed ({type(error).__name__}: {brief(error)})"
    ) from error


class Analyser:
    def __init__(self, model: Model, dims: InputDims, flags: Mapping[str, np.ndarray]) -> None:
        self.model, self.dims, self.flags = model, dims, flags
        self.analysis = Analysis(model, dims, Facts(list(dims.places)))
        self.varying: dict[str, set[tuple[int, int]]] = {}
        self.must_restart = False  # a loop's state was taken to keep its shape, and does not
        self._folded: dict[str, np.ndarray] = {}

    def run(self) -> Analysis:
        passes, before = 0, -1
        while passes < _REFINING_PASSES and before != (learnt := self._fact_count()):
            passes += 1
            before = learnt
            self.analysis.contradictions.clear()
            self.visit(
                self.model.graph, [self._input(tensor) for tensor in self.model.graph.inputs], self.analysis.facts
            )
            if self.must_restart:
                self.analysis = Analysis(self.model, self.dims, Facts(list(self.dims.places)))
                self.must_restart = False
                self._folded = {}
                passes, before = 0, -1
        return self.analysis

    def inner_facts(self, graph: gs.Graph, outer: Facts) -> Facts:
        facts = self.analysis.graph_facts.setdefault(id(graph), Facts(outer.order, outer))
        facts.forget_proofs()
        return facts

    def visit(self, graph: gs.Graph, inputs: list[Info], facts: Facts) -> list[Info]:
        analysis = self.analysis
        analysis.infos.update(zip((tensor.name for tensor in graph.inputs), inputs, strict=True))
        for node in graph.nodes:
            facts.node, analysis.node_facts[node.name] = node.name, facts
            context = analysis.context(node, facts)
            for index, (tensor, info) in enumerate(zip(node.outputs, self._results(context), strict=False)):
                if tensor.name:
                    analysis.infos[tensor.name] = self._complete(context, index, info)
        return [analysis.info(tensor) for tensor in graph.outputs]

    def apply_rule(self, context: NodeContext) -> Result:
        context.analyser = self
        return (operator_of(context.node).rule or generic.infer_with_onnx)(context)

    def _results(self, context: NodeContext) -> list[Info]:
        """Apply a node's rule. A node that no input can get through is recorded, and its results are unknown."""
        result: Result = Info()
        try:
            result = self.apply_rule(context)
        except UnknownError:
            pass
        except (ShapefixError, MemoryError):
            raise
        except Exception as error:
            reason = _why_malformed(context, error)
            if context.facts is self.analysis.facts:
                self.analysis.contradictions.append(f"{describe(context.node)}: {reason}")
        results = result if isinstance(result, list) else [result] * len(context.node.outputs)
        return [item if isinstance(item, Info) else Info(shape=tuple(item)) for item in results]

    def _complete(self, context: NodeContext, index: int, info: Info) -> Info:
        if info.dtype is None:
            declared = context.node.outputs[index].dtype
            dtype = generic.result_dtype(context, index)
            info = replace(info, dtype=declared if dtype is None else dtype)
        if info.value is None and len(context.node.outputs) == 1:
            name = context.node.name
            if name not in self._folded and (values := generic.fold(context, info)) is not None:
                self._folded[name] = values
            if name in self._folded:
                return of_constant(self._folded[name])
        return self._simplified(info, context.facts)

    @staticmethod
    def _simplified(info: Info, facts: Facts) -> Info:
        if info.is_symbolic and info.value is not None:
            elements = info.elements() or []
            if (plainer := [facts.simplify(element) for element in elements]) != elements:
                return of_elements(plainer, info.value.shape, info.dtype, info.denominator)
        if info.shape and (shape := tuple(_shortened(facts.simplify(dim)) for dim in info.shape)) != info.shape:
            return replace(info, shape=shape)
        return info

    def _input(self, tensor: gs.Variable) -> Info:
        if tensor.name in self.flags:
            return of_constant(self.flags[tensor.name])
        return self._simplified(Info(tensor.dtype, self.dims.shapes[tensor.name]), self.analysis.facts)

    def _fact_count(self) -> int:
        scopes = [self.analysis.facts, *self.analysis.graph_facts.values()]
        return sum(len(facts.constraints) + len(facts.usual) for facts in scopes)

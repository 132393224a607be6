"""Find declared dynamic dims that the graph allows at one size only, and that size.

x[batch, seq, 32] -> Reshape([-1, 13, 4, 8]) -> Add(x as heads)   gives   seq = 13
x[batch, seq, 32] -> Reshape([2, 13, 4, 8])                       gives   batch = 2, seq = 13
x[batch, seq, 32] -> Reshape([26, 32])                            gives   both frozen, at sizes to be told
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.facts import Constraint
from ...ir.model import all_nodes, is_float
from ...ir.operators import Trait, has

_SCAN = 4096
_BY_FEATURE = {"LayerNormalization", "LSTM", "GRU", "RNN", "MatMulInteger"}
_BY_CHANNEL = {"BatchNormalization", "InstanceNormalization"}
_SAMPLES = (37, 41, 43, 47, 53, 29, 23, 19, 17, 11, 7, 5, 3, 2)


def pinned_dims(analysis: Analysis, given: Mapping[str, int] | None = None) -> dict[str, tuple[int | None, str]]:
    """dim: (its one size, or None if the graph leaves a few to choose from; the node that pins it)."""
    dependent = {name: value for name, value in analysis.dependent_dims().items() if not isinstance(value, int)}
    relations, pinned, sizes = analysis.relations, dict[str, tuple[int | None, str]](), dict(given or {})

    def sweep(read: Callable[[Analysis, Constraint, ex.Expr], Mapping[str, int | None]]) -> None:
        for relation in relations:
            try:
                excess = ex.substitute(ex.substitute(relation.excess, dependent), sizes)
            except ZeroDivisionError:
                continue
            found = read(analysis, relation, excess) if isinstance(excess, ex.Expr) else {}
            pinned.update({name: (size, relation.node) for name, size in found.items()})
            sizes.update({name: size for name, size in found.items() if size is not None})

    sweep(_single_dim)
    sweep(_single_dim)  # a size found late may leave an earlier relation with one dim
    sweep(_product_of_dims)  # the last resort, as it may have to ask for the sizes
    sweep(_single_dim)
    return pinned


def _single_dim(analysis: Analysis, relation: Constraint, excess: ex.Expr) -> dict[str, int]:
    """seq == 13"""
    name, *others = ex.symbols(excess)
    size = None if others else _only_size(excess, name)
    return {} if size is None else {name: size}


def _product_of_dims(analysis: Analysis, relation: Constraint, excess: ex.Expr) -> dict[str, int | None]:
    """batch * seq == 26"""
    names = sorted(ex.symbols(excess))
    equals_a_number = len(excess.terms) == 2 and () in excess.terms
    has_only_symbols = len(ex.atoms(excess)) == len(names)
    if len(names) == 1 or not equals_a_number or not has_only_symbols:
        return {}
    sizes = _sizes_from_reshape(analysis, relation)
    return {name: sizes.get(name) for name in names}


def _only_size(excess: ex.Expr, name: str) -> int | None:
    if set(excess.terms) <= {(ex.Atom(name),), ()}:
        size, rest = divmod(-excess.terms.get((), 0), excess.terms[ex.Atom(name),])
        return size if size > 0 and not rest else None
    parts = [excess, *(arg for atom in ex.atoms(excess) for arg in atom.args)]
    numbers = [abs(number) for part in parts for number in ex.terms_of(part).values()]
    nearby = {n * factor + offset for n in numbers for factor in (1, 2) for offset in range(-2, 3)}
    found = []
    for size in sorted({*range(1, min(2 * max(numbers) + 64, _SCAN)), *(n for n in nearby if n > 0)}):
        if Constraint(excess, True).holds({name: size}):
            found.append(size)
        if len(found) > 1:
            return None
    return found[0] if found else None


def _sizes_from_reshape(analysis: Analysis, relation: Constraint) -> dict[str, int]:
    """Reshape([batch, seq, 32], [2, 13, 4, 8]) shows which factor of 26 is whose."""
    node = next((node for node in all_nodes(analysis.model.graph) if node.name == relation.node), None)
    if node is None or node.op != "Reshape":
        return {}
    source, target = analysis.info(node.inputs[0]).shape or (), analysis.info(node.outputs[0]).shape or ()
    for step in (1, -1):
        sizes = {}
        for old, new in zip(source[::step], target[::step], strict=False):
            if isinstance(new, int) and (atom := ex.as_atom(old)) and atom.kind == "symbol":
                sizes[atom.text] = new
            elif old != new:
                break
        if ex.symbols(relation.excess) <= set(sizes) and relation.holds(sizes):
            return sizes
    return {}


def is_feature_dim(analysis: Analysis, name: str, node_name: str) -> bool:
    """Whether a pinned dim counts channels or features: the weights fix those, and nothing was frozen."""
    node = next((node for node in all_nodes(analysis.model.graph) if node.name == node_name), None)
    inputs = {tensor.name: tensor for tensor in analysis.model.graph.inputs}
    last = all(
        is_float(inputs[tensor].dtype) and 0 < axis == len(inputs[tensor].shape) - 1
        for tensor, axis in analysis.dims.places[name]
    )
    if node is None:
        return False
    if has(node, Trait.CONVOLVES) or node.op in _BY_CHANNEL:
        return True
    return last and (has(node, Trait.CONTRACTS | Trait.BROADCASTS) or node.op in _BY_FEATURE)


def sample_sizes(analysis: Analysis, traced: Mapping[str, int]) -> dict[str, int]:
    """The traced sizes, and for the dims that never froze, primes: those line up with no static dim by chance."""
    dependent = {k: v for k, v in analysis.dependent_dims().items() if k not in traced and not isinstance(v, int)}
    rules = [
        Constraint(e, c.equality)
        for c in analysis.requirements
        if isinstance(e := ex.substitute(c.excess, dependent), ex.Expr)
    ]
    sizes = dict(traced)
    for name in analysis.dims.places:
        if name not in sizes and name not in dependent:
            options = [size for size in (*_SAMPLES, *range(1, _SCAN)) if size not in sizes.values()]
            sizes[name] = next((size for size in options if all(rule.holds(sizes | {name: size}) for rule in rules)), 1)
    return sizes | {
        name: size for name, formula in dependent.items() if isinstance(size := ex.substitute(formula, sizes), int)
    }

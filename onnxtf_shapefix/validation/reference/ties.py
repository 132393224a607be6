"""Which answers of the original hang on a near tie, which any runtime may settle either way.

A copy is run in which what is rounded, compared or ranked is moved by as much as a float may be off:

    before   i = ArgMax(scores)
    after    i = ArgMax(scores + direction * noise * 1e-4 * magnitude(scores))

Only operands that runtimes round differently are moved, so a tie between exact values stays a matter of the standard.
The routers of a mixture of experts are left to router_ties.py, which needs no extra tolerance.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.dataflow import ORDERS, ROUNDS, Flow
from ...errors import WorkerError
from ...ir.builder import Builder
from ...ir.model import Model, onnx_type
from ...ir.operators import MICROSOFT, Trait, has
from ...ir.rewrite import rewrite_nodes
from ...runtime.runner import Tensors
from ..metrics import distance
from ..probes.plan import Probe
from .instruments import PREFIX, add_input, table_lookup
from .oracle import NoOracleError, Oracle
from .routers import find_routers
from .sensitivity import baseline, perturbed_feed, perturbed_weights

_DIRECTION, _START = f"{PREFIX}_direction", f"{PREFIX}_noise_start"
REACH = 1e-4
_UNDER_A_STEP = 0.99
# Each pattern of noise is run with both signs. The runs at 0 show how many ties the last bit alone settles.
_DIRECTIONS = (1, -1, 1, -1, 1, -1, 0, 0)
_NOISE = np.random.default_rng(0).uniform(-1, 1, 4099).astype(np.float32)


def tie_operands(flow: Flow) -> dict[str, list[int]]:
    """Return the operands to move of each node that jumps at a tie, by the name of its first result."""
    found = {}
    for node in flow.nodes:
        if node.op == "Cast":
            dtype = flow.analysis.info(node.outputs[0]).dtype
            candidates = [0] if dtype is not None and dtype.kind in "iu" else []
        elif node.op == "NonMaxSuppression" or (has(node, Trait.COMPARES) and node.op != "Equal"):
            candidates = [0, 1]
        else:
            candidates = [0] if node.op in ORDERS | ROUNDS else []
        reals = [index for index in candidates if flow.is_real(node.inputs[index])]
        if moved := [index for index in reals if node.inputs[index].name in flow.inexact]:
            found[node.outputs[0].name] = moved if node.op in ORDERS else moved[:1]
    return found


def tied_outputs(flow: Flow) -> list[str]:
    """The outputs that a tie can change."""
    names = tie_operands(flow)
    results = [tensor for node in flow.nodes if node.outputs[0].name in names for tensor in node.outputs]
    reached = flow.downstream(results, lambda node, index: True)
    return [tensor.name for tensor in flow.graph.outputs if tensor.name in reached]


def replayed_routers(flow: Flow) -> dict[str, int]:
    """Return the k of each router whose ties router_ties.py settles, by the name of its first result."""
    outermost = set(map(id, flow.graph.nodes))
    routers = [router for router in find_routers(flow) if id(router.node) in outermost]
    return {r.node.outputs[0].name: r.chosen for r in routers if r.node.inputs[0].name in flow.inexact}


def fused_router_scores(node: gs.Node) -> int | None:
    """Return the operand that holds the scores, if the node has a router inside it."""
    return 1 if node.domain == MICROSOFT and node.op in ("MoE", "QMoE") else None


def _perturb_ties(flow: Flow, with_routers: bool, model: Model) -> None:
    replayed = {} if with_routers else replayed_routers(flow)
    operands = {name: moved for name, moved in tie_operands(flow).items() if name not in replayed}
    outermost = set() if with_routers else set(map(id, model.graph.nodes))
    direction, start = add_input(model, _DIRECTION, np.float32, []), add_input(model, _START, np.int64, [])

    def perturbed(builder: Builder, node: gs.Node, index: int) -> gs.Tensor:
        op, original = builder.op, node.inputs[index]
        values = op("Cast", original, to=onnx_type(np.float32))
        size = op("Min", op("Abs", values), np.float32(1e30))
        usual = op("ReduceMean", op("Min", size, np.float32(1)), keepdims=0)
        # A zero is taken for exact, as a mask or a Relu leaves it.
        reach = op("Mul", op("Mul", op("Add", size, usual), op("Sign", size)), np.float32(REACH))
        if node.op in ORDERS or fused_router_scores(node):
            reach = op("Mul", reach, table_lookup(builder, _NOISE, op("Shape", values), start))
        elif not has(node, Trait.COMPARES):
            reach = op("Min", reach, np.float32(_UNDER_A_STEP))
        moved = op(
            "Cast", op("Add", values, op("Mul", reach, direction)), to=onnx_type(flow.analysis.info(original).dtype)
        )
        # A value that is compared with itself, as with its row's largest, is equal on every runtime.
        return op("Where", op("Equal", *node.inputs), original, moved) if has(node, Trait.COMPARES) else moved

    def rewrite(builder: Builder, node: gs.Node) -> None:
        for index in operands.get(node.outputs[0].name, ()):
            node.inputs[index] = perturbed(builder, node, index)
        scores = fused_router_scores(node)
        if scores and id(node) not in outermost and node.inputs[scores].name in flow.inexact:
            node.inputs[scores] = perturbed(builder, node, scores)

    rewrite_nodes(model, rewrite, PREFIX)


def measure_ties(probes: Sequence[Probe], oracle: Oracle, with_routers: bool = False) -> None:
    """Fill in each probe's `ties`, `tie_counts` and `tie_shapes`, unless it has them.

    `with_routers` is for a golden file, beside which there is no original to run again.
    """
    flow, pending = oracle.subject.flow, [probe for probe in probes if probe.expected and not probe.tie_shapes]
    names = tied_outputs(flow)
    perturbed = oracle.variant(perturbed_weights(oracle, 0), partial(_perturb_ties, flow, with_routers))
    try:
        for probe in pending if names else ():
            try:
                runs = [perturbed.answer(_tie_feed(probe, turn, flow), probe.sizes) for turn in range(len(_DIRECTIONS))]
                _record(probe, names, baseline(probe, oracle), list(map(probe.as_expected, runs)))
            except WorkerError:
                continue  # no tie is allowed for
    except NoOracleError:
        return
    finally:
        perturbed.close()
        oracle.close()


def _tie_feed(probe: Probe, turn: int, flow: Flow) -> Tensors:
    controls: Tensors = {
        _DIRECTION: np.array(_DIRECTIONS[turn], np.float32),
        _START: np.array(turn // 2 * 1009, np.int64),
    }
    return perturbed_feed(probe, turn, flow) | controls


def _record(probe: Probe, names: list[str], before: Tensors, runs: list[Tensors]) -> None:
    probe.ties, probe.tie_counts, probe.tie_shapes = {}, {}, {}
    for name in (name for name in names if name in before):
        values, moved, count = before[name], np.zeros(before[name].shape, np.float32), 0
        for direction, outputs in zip(_DIRECTIONS, runs, strict=True):
            if outputs[name].shape == values.shape:
                moved = np.fmax(moved, distance(outputs[name], values))
                count = count if direction else max(count, int((outputs[name] != values).sum()))
        probe.ties[name], probe.tie_counts[name] = np.asarray(moved), count
        probe.tie_shapes[name] = [list(shape) for shape in {values.shape, *(run[name].shape for run in runs)}]

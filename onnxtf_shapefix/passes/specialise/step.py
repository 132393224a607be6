"""One decoding step, studied: a batch of one, no switch, and each tensor sorted by what it depends on.

    before   If(use_cache) { first step } else { later step };  ids [batch, seq], past [batch, 2, past_len, 8]
    after    later step;  ids [1, fresh], past [1, 2, past, 8], mask [1, past + fresh]

A tensor is *data* if the values of the tokens, the caches or the encoder's states reach it. It is *positional* if
only sizes, the mask and the positions do: so are causal masks, windows, ALiBi, rotary angles and position embeddings.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis, analyse
from ...errors import BadInputError
from ...ir.decoder import DecoderSpec
from ...ir.model import Model, all_nodes, is_float, producer, subgraphs
from ...onnx_io.exporter import clone
from ..expand.cache import append_plainly
from ..shape_fix import fix_model
from ..simplify import redirect
from .encoder import rules_in_free_dims
from .fixed_shapes import declare_inputs, drop_unread_inputs, freeze, refusal, resolved

BATCH, FRESH, PAST, CONTEXT = (ex.symbol(name) for name in ("batch", "fresh", "past", "context"))
TOTAL = PAST + FRESH


class Step:
    def __init__(self, model: Model, plan: DecoderSpec, context_length: int) -> None:
        self.plan, [self.tokens] = plan, plan.names("tokens")
        self.dtypes = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
        self.model = _along_path(model, plan, uses_cache=True)
        append_plainly(self.model)
        self.shapes: dict[str, list[ex.Dim]] = _in_our_dims(analyse(self.model), plan) | {
            tensor.name: [1] * len(tensor.shape)
            for tensor in model.graph.inputs
            if plan.purposes[tensor.name] == "use_cache"
        }
        self.context_length = context_length
        self.sizes: dict[str, ex.Dim] = {str(BATCH): 1, str(CONTEXT): context_length}
        self.made_up = [
            name for name, purpose in plan.purposes.items()
            if purpose in ("mask", "positions") or (purpose == "other" and FRESH in self.shapes[name])
        ]  # fmt: skip
        self.start = self._start(model)
        self._require_a_mask_for_padding()
        declare_inputs(self.model, self.shapes_at({}))
        fix_model(self.model)
        self.analysis = analyse(self.model)
        self.dependent = self.analysis.dependent_dims()
        self.rules = rules_in_free_dims(self.analysis.requirements, self.dependent)
        self.data, self.positional = self._sort_tensors()
        self.caches = self._pair_caches()

    @property
    def takes_chunks(self) -> bool:
        """Whether it reads several tokens at once after a cache."""
        return FRESH in self.shapes[self.tokens] and str(FRESH) not in self.dependent

    @property
    def total(self) -> ex.Dim:
        """The length of the text, as the analysis has it."""
        return TOTAL if self.takes_chunks else PAST + 1

    def shapes_at(self, sizes: Mapping[str, ex.Dim]) -> dict[str, list[ex.Dim]]:
        known = self.sizes | dict(sizes)
        return {name: [ex.substitute(dim, known) for dim in shape] for name, shape in self.shapes.items()}

    def shape(self, tensor: gs.Tensor) -> list[ex.Dim]:
        return [ex.substitute(dim, self.dependent) for dim in self.analysis.info(tensor).shape or ()]

    def growing_axes(self, tensor: gs.Tensor) -> list[int]:
        return [axis for axis, dim in enumerate(self.shape(tensor)) if str(PAST) in ex.symbols(dim)]

    def allows(self, past: int, fresh: int) -> bool:
        return all(rule.holds({str(PAST): past, str(FRESH): fresh}) for rule in self.rules)

    def usual_value(self, name: str) -> int:
        """What a mask, or another input that is made up, holds for a real token. A bias of attention holds 0."""
        is_bias = is_float(self.dtypes[name]) and len(self.shapes[name]) > 2
        return int(self.plan.purposes[name] in ("mask", "encoder_mask") and not is_bias)

    def feed(self, names: list[str], past: int) -> dict[str, np.ndarray]:
        """For one token at this position. Of the inputs that are not made up, only the shapes matter."""
        sizes, feed = self.sizes | {str(PAST): past, str(FRESH): 1}, {}
        for name in names:
            feed[name] = np.zeros([ex.substitute(dim, sizes) for dim in self.shapes[name]], self.dtypes[name])  # type: ignore[misc]
            if name in self.made_up:
                feed[name][...] = past if self.plan.purposes[name] == "positions" else self.usual_value(name)
        return feed

    def _start(self, merged: Model) -> Model | None:
        """The part of a merged decoder's first step that turns the encoder's states into caches."""
        made = {name: self.plan.continuations.get(name) for name in self.plan.names("encoder_cache")}
        if not (made and all(made.values()) and self.plan.names("use_cache")):
            return None
        model = _along_path(merged, self.plan, uses_cache=False)
        declare_inputs(model, self.shapes_at({str(PAST): 0, str(FRESH): 1}))
        model.graph.outputs = [tensor for tensor in model.graph.outputs if tensor.name in made.values()]
        model.graph.cleanup()
        freeze(model)
        drop_unread_inputs(model)
        if any(not self.plan.purposes[tensor.name].startswith("encoder") for tensor in model.graph.inputs):
            raise refusal("what its first step keeps for the later ones depends on the tokens")
        results = {tensor.name: tensor.shape for tensor in model.graph.outputs}
        if not any(CONTEXT in self.shapes[tensor.name] for tensor in model.graph.inputs):
            for name, source in made.items():  # -ois has fixed the states' length, and so theirs
                self.shapes[name] = [self.shapes[name][0], *results[source][1:]]
        return model

    def _require_a_mask_for_padding(self) -> None:
        varying = [name for name, shape in self.shapes.items() if CONTEXT in shape]
        if varying and not set(varying) & set(self.plan.names("encoder_mask")):
            example = ",".join(
                "LENGTH" if dim == CONTEXT else str(ex.substitute(dim, self.sizes)) for dim in self.shapes[varying[0]]
            )
            raise BadInputError(
                f"{varying[0]!r} has a dynamic length and no mask, so it cannot be padded. "
                f"Give the length of the encoder's output with -ois {varying[0]}:{example} (1500 for Whisper)."
            )

    def _sort_tensors(self) -> tuple[set[str], set[str]]:
        positional = set(self.made_up)
        data = {tensor.name for tensor in self.model.graph.inputs} - positional
        for node in self.model.graph.nodes:
            read = {tensor.name for tensor in operands(node)}
            results = {tensor.name for tensor in node.outputs if tensor.name}
            if read & data and node.op not in ("Shape", "Size"):
                data |= results
            elif read & data or read & positional:
                positional |= results
        return data, positional

    def _pair_caches(self) -> dict[str, str]:
        """From each cache to the output that continues it, found by following the growing axis back."""
        pairs = {}
        for output in self.model.graph.outputs:
            tensor = output
            while node := producer(tensor):
                growing = [t for t in node.inputs if t.name in self.data and self.growing_axes(t)]
                if not growing:
                    break
                tensor = growing[0]
            grown = [ex.substitute(dim, {str(PAST): self.total}) for dim in self.shape(tensor)]
            if self.plan.purposes.get(tensor.name) == "cache" and self.shape(output) == grown:
                pairs[tensor.name] = output.name
        if missing := [name for name in self.plan.names("cache") if name not in pairs]:
            raise refusal(f"no output is the cache {missing[0]!r} with the new tokens appended")
        return {name: pairs[name] for name in self.plan.names("cache")}


def operands(node: gs.Node) -> list[gs.Tensor]:
    """Those that its subgraphs read too."""
    return [*node.inputs, *(t for graph in subgraphs(node) for inner in all_nodes(graph) for t in inner.inputs)]


def _along_path(merged: Model, plan: DecoderSpec, uses_cache: bool) -> Model:
    model = clone(merged)
    switches = [tensor for tensor in model.graph.inputs if plan.purposes[tensor.name] == "use_cache"]
    if switches:
        redirect(model, {t.name: model.constant(np.full([1] * len(t.shape), uses_cache)) for t in switches})
        model.graph.inputs = [tensor for tensor in model.graph.inputs if plan.purposes[tensor.name] != "use_cache"]
        fix_model(model)
    return model


def _in_our_dims(analysis: Analysis, plan: DecoderSpec) -> dict[str, list[ex.Dim]]:
    """Exporters name dims loosely, so each dynamic axis is named after its input's purpose and its place."""
    dependent, shapes = analysis.dependent_dims(), {}
    tokens = resolved(analysis, plan.names("tokens")[0], dependent)
    if len(tokens) != 2 or any(isinstance(dim, int) and dim != 1 for dim in tokens):
        raise refusal(f"a decoder's tokens must be [1 or dynamic, 1 or dynamic], not {tokens}")
    fresh = FRESH if tokens[1] != 1 else 1
    lengths = {"tokens": fresh, "positions": fresh, "mask": PAST + fresh, "cache": PAST}
    for name in analysis.dims.shapes:
        shape, purpose = resolved(analysis, name, dependent), plan.purposes[name]
        length = lengths.get(purpose, fresh if purpose == "other" and tokens[1] in shape else CONTEXT)
        dynamic = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
        for axis in dynamic:
            is_length = axis == dynamic[-1] and (axis > 0 or purpose in lengths) and shape[axis] != tokens[0]
            shape[axis] = length if is_length else fresh if shape[axis] == tokens[1] else BATCH
        shapes[name] = shape
    return shapes

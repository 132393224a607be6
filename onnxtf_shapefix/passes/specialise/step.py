"""Specialise a decoder to a batch of one and its later steps, and classify its tensors by what they depend on.

    before   If(use_cache) { first step } else { later step };  ids [batch, seq], past [batch, 2, past_len, 8]
    after    later step;  ids [1, fresh], past [1, 2, past, 8], mask [1, past + fresh]

`fresh` counts the new tokens. A tensor is *data* if the values of the tokens, the states or the encoder's outputs reach
it. It is *positional* if only the cache's length, the mask and the positions do: so are causal masks, windows, ALiBi,
rotary angles and position embeddings. Any other is a constant once the number of new tokens is fixed.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis, analyse
from ...errors import BadInputError
from ...ir.decoder import DecoderSpec, Purpose, StateKind
from ...ir.model import Model, all_nodes, is_float, subgraphs
from ...ir.rewrite import redirect
from ...onnx_io.exporter import clone
from ..expand.cache import append_plainly
from ..shape_fix import fix_model
from .fixed_shapes import declare_inputs, drop_unread_inputs, freeze, refusal, resolved, rules_in_free_dims

BATCH, FRESH, PAST, CONTEXT = (ex.symbol(name) for name in ("batch", "fresh", "past", "context"))
TOTAL = PAST + FRESH
_SETTINGS = (Purpose.USE_CACHE, Purpose.LOGITS_TO_KEEP)  # inputs that become constants
_SAMPLED_SIZES = (1, 2, 6, 33, 130)
_OF_THE_ENCODER = (Purpose.ENCODER_STATES, Purpose.ENCODER_MASK, Purpose.ENCODER_CACHE)


class Step:
    def __init__(self, model: Model, spec: DecoderSpec, context_length: int) -> None:
        self.spec = spec
        self.dtypes = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
        self.model = _with_settings(model, spec, uses_cache=True)
        append_plainly(self.model)
        self.shapes = _in_our_dims(analyse(self.model), spec)
        for tensor in model.graph.inputs:
            self.shapes.setdefault(tensor.name, [1] * len(tensor.shape))
        self.context_length = context_length
        self.sizes: dict[str, ex.Dim] = {str(BATCH): 1, str(CONTEXT): context_length}
        # The inputs that no signature takes, since the position determines them.
        self.implied = spec.names(Purpose.MASK, Purpose.POSITIONS)
        self.implied += [name for name in spec.names(Purpose.OTHER) if FRESH in self.shapes[name]]
        self.start = self._start(model)
        self._require_a_mask_for_padding()
        self.caches, self.states = spec.pairs(StateKind.APPENDED), spec.pairs(StateKind.REPLACED)
        self.encoder_caches = spec.pairs(StateKind.FROM_ENCODER) if self.start else {}
        self.other_outputs = self._other_outputs()
        declare_inputs(self.model, self.shapes_at({}))
        fix_model(self.model)
        self.analysis = analyse(self.model)
        self.dependent = self.analysis.dependent_dims()
        self.rules = rules_in_free_dims(self.analysis.requirements, self.dependent)
        self._plain_dims: dict[ex.Dim, ex.Dim] = {}
        self.data, self.positional = self._classify_tensors()
        self._require_next_states()

    @property
    def takes_chunks(self) -> bool:
        """Whether it reads several tokens at once after a cache."""
        return FRESH in self.shapes[self.spec.tokens] and str(FRESH) not in self.dependent

    @property
    def total(self) -> ex.Dim:
        """The length of the sequence, as the analysis has it."""
        return TOTAL if self.takes_chunks else PAST + 1

    def shapes_at(self, sizes: Mapping[str, ex.Dim]) -> dict[str, list[ex.Dim]]:
        known = self.sizes | dict(sizes)
        return {name: [ex.substitute(dim, known) for dim in shape] for name, shape in self.shapes.items()}

    def shape(self, tensor: gs.Tensor) -> list[ex.Dim]:
        return [self._simplified(dim) for dim in self.analysis.info(tensor).shape or ()]

    def elements(self, tensor: gs.Tensor) -> list[ex.Dim]:
        """The contents of a tensor of sizes, or nothing if they are not known."""
        return [self._simplified(dim) for dim in self.analysis.info(tensor).elements() or ()]

    def growing_axes(self, tensor: gs.Tensor) -> list[int]:
        return [axis for axis, dim in enumerate(self.shape(tensor)) if str(PAST) in ex.symbols(dim)]

    def counts_new_tokens(self, tensor: gs.Tensor) -> bool:
        """Whether it holds sizes that follow from the number of new tokens alone."""
        is_computable = self.analysis.info(tensor).is_computable
        return is_computable and all(ex.symbols(dim) <= {str(FRESH)} for dim in self.elements(tensor))

    def allows(self, past: int, fresh: int) -> bool:
        return all(rule.holds({str(PAST): past, str(FRESH): fresh}) for rule in self.rules)

    def implied_value(self, name: str) -> int:
        """What a mask, or another implied input, holds for a real token. A bias of attention holds 0."""
        is_bias = is_float(self.dtypes[name]) and len(self.shapes[name]) > 2
        return int(self.spec.purposes[name] is Purpose.MASK and not is_bias)

    def feed(self, names: list[str], past: int) -> dict[str, np.ndarray]:
        """Make these inputs for one token at this position. Of those that are not implied, only the shapes matter."""
        sizes, feed = self.sizes | {str(PAST): past, str(FRESH): 1}, {}
        for name in names:
            feed[name] = np.zeros([ex.substitute(dim, sizes) for dim in self.shapes[name]], self.dtypes[name])  # type: ignore[misc]
            if name in self.implied:
                feed[name][...] = past if self.spec.purposes[name] is Purpose.POSITIONS else self.implied_value(name)
        return feed

    def _simplified(self, dim: ex.Dim) -> ex.Dim:
        """Write a dim in `past` and `fresh`. A long formula that only comes to one of the two lengths is shortened."""
        if dim not in self._plain_dims:
            own = ex.substitute(dim, self.dependent)
            lengths = [FRESH, TOTAL] if self.takes_chunks and ex.symbols(own) <= {str(PAST), str(FRESH)} else []
            self._plain_dims[dim] = next((length for length in lengths if self._agree(own, length)), own)
        return self._plain_dims[dim]

    def _agree(self, dim: ex.Dim, length: ex.Dim) -> bool:
        """Whether two dims are equal from the shortest sequence to the longest."""
        sizes = [0, *(size for size in _SAMPLED_SIZES if size < self.context_length), self.context_length - 1]
        pairs = ((past, more + 1) for past in sizes for more in sizes if past + more < self.context_length)
        samples = ({str(PAST): past, str(FRESH): fresh} for past, fresh in pairs if self.allows(past, fresh))
        return all(ex.substitute(dim, sample) == ex.substitute(length, sample) for sample in samples)

    def _start(self, merged: Model) -> Model | None:
        """Cut out the part of a merged decoder's first step that turns the encoder's states into caches."""
        made = self.spec.pairs(StateKind.FROM_ENCODER)
        if not made or list(made) != self.spec.names(Purpose.ENCODER_CACHE) or not self.spec.names(Purpose.USE_CACHE):
            return None
        model = _with_settings(merged, self.spec, uses_cache=False)
        declare_inputs(model, self.shapes_at({str(PAST): 0, str(FRESH): 1}))
        model.graph.outputs = [tensor for tensor in model.graph.outputs if tensor.name in made.values()]
        model.graph.cleanup()
        freeze(model)
        drop_unread_inputs(model)
        if any(self.spec.purposes[tensor.name] not in _OF_THE_ENCODER for tensor in model.graph.inputs):
            raise refusal("what its first step keeps for the later ones depends on the tokens")
        results = {tensor.name: tensor.shape for tensor in model.graph.outputs}
        if not any(CONTEXT in self.shapes[tensor.name] for tensor in model.graph.inputs):
            for name, source in made.items():  # -ois has fixed the states' length, and so theirs
                self.shapes[name] = [self.shapes[name][0], *results[source][1:]]
        return model

    def _require_a_mask_for_padding(self) -> None:
        varying = [name for name, shape in self.shapes.items() if CONTEXT in shape]
        if varying and not set(varying) & set(self.spec.names(Purpose.ENCODER_MASK)):
            example = ",".join(
                "LENGTH" if dim == CONTEXT else str(ex.substitute(dim, self.sizes)) for dim in self.shapes[varying[0]]
            )
            raise BadInputError(
                f"{varying[0]!r} has a dynamic length and no mask, so it cannot be padded. "
                f"Give the length of the encoder's output with -ois {varying[0]}:{example} (1500 for Whisper)."
            )

    def _other_outputs(self) -> dict[str, list[ex.Dim] | None]:
        """The outputs besides logits and states, with their shapes before the batch and the context are fixed."""
        known = {self.spec.logits, *(self.caches | self.states | self.encoder_caches).values()}
        others = [tensor for tensor in self.model.graph.outputs if tensor.name not in known]
        if not others:
            return {}
        declare_inputs(self.model, self.shapes)
        analysis = analyse(self.model)
        dependent, shapes = analysis.dependent_dims(), {t.name: analysis.info(t).shape for t in others}
        if str(FRESH) in dependent and FRESH in self.shapes[self.spec.tokens]:
            dependent = {}
        return {n: None if s is None else [ex.substitute(dim, dependent) for dim in s] for n, s in shapes.items()}

    def _classify_tensors(self) -> tuple[set[str], set[str]]:
        positional = set(self.implied)
        data = {tensor.name for tensor in self.model.graph.inputs} - positional
        for node in self.model.graph.nodes:
            read = {tensor.name for tensor in operands(node)}
            results = [tensor for tensor in node.outputs if tensor.name]
            if read & data and node.op not in ("Shape", "Size"):
                data.update(tensor.name for tensor in results)
            elif (read & data or read & positional) and not all(map(self.counts_new_tokens, results)):
                positional.update(tensor.name for tensor in results)
        return data, positional

    def _require_next_states(self) -> None:
        tensors = {tensor.name: tensor for tensor in (*self.model.graph.inputs, *self.model.graph.outputs)}
        for name, output in self.caches.items():
            grown = [ex.substitute(dim, {str(PAST): self.total}) for dim in self.shape(tensors[name])]
            if self.shape(tensors[output]) != grown:
                raise refusal(f"the output {output!r} is not the cache {name!r} with the new tokens appended")


def operands(node: gs.Node) -> list[gs.Tensor]:
    """The tensors that a node reads, in its subgraphs too."""
    return [*node.inputs, *(t for graph in subgraphs(node) for inner in all_nodes(graph) for t in inner.inputs)]


def _with_settings(merged: Model, spec: DecoderSpec, uses_cache: bool) -> Model:
    """Copy the model, with one branch of a merged decoder selected, and logits for the last token only."""
    model, constants = clone(merged), {}
    for tensor in model.graph.inputs:
        if (purpose := spec.purposes[tensor.name]) in _SETTINGS:
            value = uses_cache if purpose is Purpose.USE_CACHE else 1
            constants[tensor.name] = model.constant(np.full([1] * len(tensor.shape), value, tensor.dtype))
    if constants:
        redirect(model, constants)
        model.graph.inputs = [tensor for tensor in model.graph.inputs if tensor.name not in constants]
        fix_model(model)
    return model


def _in_our_dims(analysis: Analysis, spec: DecoderSpec) -> dict[str, list[ex.Dim]]:
    """Name each dynamic axis of the inputs after its input's purpose and its place, as exporters name dims loosely."""
    dependent, shapes = analysis.dependent_dims(), {}
    tokens = resolved(analysis, spec.tokens, dependent)[:2]
    if len(tokens) != 2 or any(isinstance(dim, int) and dim != 1 for dim in tokens):
        raise refusal(f"a decoder's tokens must be [1 or dynamic, 1 or dynamic], not {tokens}")
    fresh = FRESH if tokens[1] != 1 else 1
    lengths = dict.fromkeys((Purpose.TOKENS, Purpose.EMBEDDINGS, Purpose.POSITIONS), fresh)
    lengths |= {Purpose.MASK: PAST + fresh if spec.names(Purpose.CACHE) else fresh, Purpose.CACHE: PAST}
    lengths |= {Purpose.STATE: BATCH}
    for name in analysis.dims.shapes:
        shape, purpose = resolved(analysis, name, dependent), spec.purposes[name]
        length = lengths.get(purpose, fresh if purpose is Purpose.OTHER and tokens[1] in shape else CONTEXT)
        dynamic = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
        for axis in dynamic:
            is_length = axis == dynamic[-1] and (axis > 0 or purpose in lengths) and shape[axis] != tokens[0]
            shape[axis] = length if is_length else fresh if shape[axis] == tokens[1] else BATCH
        shapes[name] = shape
    return shapes

"""A model without a cache, at each of a few lengths.

before   ids [batch, seq]
after    length_32: ids [1, 32]      length_128: ids [1, 128]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...analysis.decoder import find_streaming_states
from ...analysis.roles import batch_dims, rows_looked_up
from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import analyse
from ...errors import BadInputError
from ...ir.model import Model
from ...onnx_io.exporter import clone
from .fixed_shapes import declare_inputs, freeze, refusal, resolved, rules_in_free_dims
from .text_end import mark_the_end

Sizes = dict[str, int]
DEFAULT_LENGTHS = (32, 128, 512)
_FURTHEST_SEARCH = 1 << 13


class Encoder:
    def __init__(self, model: Model, has_lengths: bool = False) -> None:
        """Analyse the model, and edit it in place. `has_lengths` says that the user named the signatures' lengths."""
        unmarked = analyse(model)
        self.limits = {tensor.name: rows_looked_up(unmarked, tensor) for tensor in model.graph.inputs}
        self.end_marks = mark_the_end(model, unmarked)
        self.model, self.analysis = model, analyse(model) if self.end_marks else unmarked
        dependent = self.analysis.dependent_dims()
        self.shapes = {name: resolved(self.analysis, name, dependent) for name in self.analysis.dims.shapes}
        self.output_shapes: dict[str, list[ex.Dim] | None] = {}
        for tensor in model.graph.outputs:
            shape = self.analysis.info(tensor).shape
            self.output_shapes[tensor.name] = None if shape is None else [ex.substitute(d, dependent) for d in shape]
        self.rules = rules_in_free_dims([*self.analysis.requirements, *self.analysis.relations], dependent)
        free = [name for name in self.analysis.dims.places if name not in dependent]
        batches = [name for name in free if name in batch_dims(self.analysis)]
        # With nothing else to vary, the lengths that were asked for are those of the first axis.
        is_length = has_lengths and batches == free
        self.batch = batches[0] if batches and not is_length and not self.broken_rules({batches[0]: 1}) else None
        self.lengths = [name for name in free if name != self.batch]

    @property
    def states(self) -> dict[str, str]:
        """Of a streaming model: from each input that is carried between calls to its next value."""
        return find_streaming_states(self.analysis)

    def choose_sizes(self, lengths: Sequence[int]) -> dict[str, Sizes]:
        """The sizes of each signature by its key, shortest first."""
        if not self.lengths:
            return {"serving_default": self.sizes_at(0)}
        chosen = {self.nearest_length(length) for length in lengths or DEFAULT_LENGTHS}
        return {f"length_{length}": self.sizes_at(length) for length in sorted(chosen)}

    def signature(self, sizes: Mapping[str, int]) -> Model:
        model = clone(self.model)
        declare_inputs(model, {name: [ex.substitute(d, sizes) for d in shape] for name, shape in self.shapes.items()})
        freeze(model)
        return model

    def sizes_at(self, length: int) -> Sizes:
        return dict.fromkeys(self.lengths, length) | ({self.batch: 1} if self.batch else {})

    def broken_rules(self, sizes: Sizes) -> str:
        """The model's requirements that these sizes do not meet, in words."""
        return "; ".join(str(rule) for rule in self.rules if not rule.holds(sizes))

    def nearest_length(self, wanted: int) -> int:
        """The closest length that the model takes. Its bound takes the place of every longer one."""
        nearby = (wanted + sign * step for step in range(max(wanted, _FURTHEST_SEARCH)) for sign in (1, -1))
        for length in nearby:
            if length > 0 and all(rule.holds(self.sizes_at(length)) for rule in self.rules):
                return length
        broken = self.broken_rules(self.sizes_at(wanted))
        if len(self.lengths) > 1:
            raise BadInputError(
                f"a signature gives {', '.join(self.lengths)} one size, but the model requires that {broken}. "
                "Fix all but one of them with -ois."
            )
        raise refusal(f"no length near {wanted} meets {broken}")

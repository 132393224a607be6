"""A model without a cache, at each of a few lengths.

before   ids [batch, seq]
after    length_32: ids [1, 32]      length_128: ids [1, 128]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...analysis.roles import batch_dims, rows_looked_up
from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import analyse
from ...errors import BadInputError
from ...ir.model import Model
from ...onnx_io.exporter import clone
from .fixed_shapes import declare_inputs, freeze, refusal, resolved, rules_in_free_dims
from .text_end import mark_the_end

DEFAULT_LENGTHS = (32, 128, 512)
_FURTHEST_SEARCH = 1 << 13


class Encoder:
    def __init__(self, model: Model, lengths: Sequence[int]) -> None:
        unmarked = analyse(model)
        self.limits = {tensor.name: rows_looked_up(unmarked, tensor) for tensor in model.graph.inputs}
        self.padding = mark_the_end(model, unmarked)
        self.model, self.analysis = model, analyse(model) if self.padding else unmarked
        self.dependent = self.analysis.dependent_dims()
        self.shapes = {name: resolved(self.analysis, name, self.dependent) for name in self.analysis.dims.shapes}
        self.rules = rules_in_free_dims([*self.analysis.requirements, *self.analysis.relations], self.dependent)
        free = [name for name in self.analysis.dims.places if name not in self.dependent]
        batches = [name for name in free if name in batch_dims(self.analysis)]
        # With nothing else to vary, the lengths that were asked for are those of the first axis.
        is_length = bool(lengths) and batches == free
        self.batch = batches[0] if batches and not is_length and self._allows({batches[0]: 1}) else None
        self.lengths = [name for name in free if name != self.batch]
        self.notes: list[str] = []
        chosen = {self._nearest(length, bool(lengths)) for length in lengths or DEFAULT_LENGTHS} if self.lengths else ()
        self.sizes = {f"length_{length}": self._sizes(length) for length in sorted(chosen)}
        self.sizes = self.sizes or {"serving_default": self._sizes(0)}

    def signatures(self) -> Iterator[tuple[str, Model]]:
        for key, sizes in self.sizes.items():
            model = clone(self.model)
            declare_inputs(model, {n: [ex.substitute(d, sizes) for d in shape] for n, shape in self.shapes.items()})
            freeze(model)
            yield key, model

    def _sizes(self, length: int) -> dict[str, int]:
        return dict.fromkeys(self.lengths, length) | ({self.batch: 1} if self.batch else {})

    def _allows(self, sizes: dict[str, int]) -> bool:
        return all(rule.holds(sizes) for rule in self.rules)

    def _nearest(self, wanted: int, is_asked_for: bool) -> int:
        """The model's bound takes the place of every longer length."""
        nearby = (wanted + sign * step for step in range(max(wanted, _FURTHEST_SEARCH)) for sign in (1, -1))
        found = next((length for length in nearby if length > 0 and self._allows(self._sizes(length))), None)
        broken = "; ".join(str(rule) for rule in self.rules if not rule.holds(self._sizes(wanted)))
        if found is None and len(self.lengths) > 1:
            raise BadInputError(
                f"a signature gives {', '.join(self.lengths)} one size, but the model requires that {broken}. "
                "Fix all but one of them with -ois."
            )
        if found is None:
            raise refusal(f"no length near {wanted} meets {broken}")
        if found != wanted and is_asked_for:
            self.notes.append(f"length {found} takes the place of {wanted}, as the model requires that {broken}")
        return found

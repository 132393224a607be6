"""manifest.json, a stored format: which signature takes which sizes, and how. docs/manifest.md has its fields."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...analysis.shapes import expr as ex
from ...errors import BadInputError, brief
from ...ir.decoder import DecoderSpec, Purpose, decoder_spec

MANIFEST_VERSION = 1
MANIFEST_FILE, MODEL_FILE = "manifest.json", "model.tflite"
# A number, the name of a dim, or a list: an operator, then its operands. None is whatever the signature gives.
Size = Any
_OPERATORS: Mapping[str, Any] = {
    "+": sum, "*": math.prod, "div": lambda pair: pair[0] // pair[1], "min": min, "broadcast": max,
}  # fmt: skip
_Record = TypeVar("_Record")


@dataclass
class ManifestPort:
    """An input or an output, as the ONNX model has it."""

    dtype: str  # float32, int32, or bool, which the signatures take and give as int32
    shape: list[Size] | None
    purpose: str = Purpose.OTHER
    padding: float = 0  # what an input is padded with
    usual: int | None = None  # the value that every element must have: in a decoder, or in an encoder's padded row
    hiding: Sequence[float] | None = None  # the least and the greatest value that hide a token
    limit: int | None = None  # for an encoder's ids: how many rows their table has

    def rules_out_padding(self, values: np.ndarray) -> bool:
        """Whether these values hide tokens in such a way that more padding would change an encoder's results."""
        if self.usual is not None and (values != self.usual).any():
            return True
        if self.hiding is None or not values.size:
            return False
        low, high = self.hiding
        raised = np.maximum(np.atleast_1d(values).astype(np.float64), np.finfo(np.float32).min)  # -inf hides too
        return bool(((low <= raised) & (raised <= high)).all(-1).any())


@dataclass
class Requirement:
    excess: Size  # must not be negative
    equality: bool  # must be 0
    text: str


@dataclass
class Decoding:
    """How to call a decoder's signatures."""

    tokens: str | None  # None if it takes only embeddings
    positions: str  # the signatures' own input: the position of each token
    logits: str
    vocabulary: int
    cache_length: int
    caches: dict[str, str]  # from an input to the output that is its next value
    encoder_caches: dict[str, str]  # from an input to the output of the signature "start" that gives it
    last_token_only: bool
    states: dict[str, str] = field(default_factory=dict)  # as `caches`, for state that is replaced
    embeddings: str | None = None  # beside `tokens`, it is read where an id is -1
    padding_position: int | None = None  # the position of a chunk's padding; None means that it counts on
    # For each cache whose output holds only the new tokens' entries: the axis along which the caller writes them in.
    cache_axes: dict[str, int] = field(default_factory=dict)
    pads_chunks: bool = True  # if not, a prefill signature takes only a full chunk
    other_outputs: list[str] = field(default_factory=list)  # what "decode" gives besides logits and state
    # The caches that the signatures take and give with their last two axes swapped.
    transposed_caches: list[str] = field(default_factory=list)

    def as_stored(self, name: str, shape: Sequence[Size]) -> list[Size]:
        """An input's shape as the signatures have it."""
        return [*shape[:-2], shape[-1], shape[-2]] if name in self.transposed_caches else list(shape)

    def swap_layout(self, name: str, values: np.ndarray) -> np.ndarray:
        """A view of an input as the signatures take it, if it is as the ONNX model has it, and the other way round."""
        return values.swapaxes(-1, -2) if name in self.transposed_caches else values


@dataclass
class Check:
    """Every signature copies this input, a float32[1], to this output, unless the call failed."""

    input: str
    output: str


@dataclass
class Manifest:
    inputs: dict[str, ManifestPort]
    outputs: dict[str, ManifestPort]
    signatures: dict[str, dict[str, int]]  # the sizes of each, shortest first
    batch: str | None  # the dim whose rows may be run one by one
    padded: list[str] = field(default_factory=list)  # the dims that may be padded
    requires: list[Requirement] = field(default_factory=list)
    decoder: Decoding | None = None
    states: dict[str, str] = field(default_factory=dict)  # of a streaming model: from an input to its next value
    check: Check | None = None
    gpu: str = "unchecked"  # the lowest precision in which a GPU may run it: float16, float32 or unchecked
    weights: str = "float32"
    bytes: int = 0  # of the model's file
    version: int = MANIFEST_VERSION

    @property
    def decoder_spec(self) -> DecoderSpec | None:
        if self.decoder is None:
            return None
        pairs = self.decoder.caches | self.decoder.states | self.decoder.encoder_caches
        return decoder_spec([self.decoder.logits], {name: port.purpose for name, port in self.inputs.items()}, pairs)

    @property
    def chunks(self) -> list[int]:
        """How many tokens each of a decoder's prefill signatures takes."""
        return [sizes["fresh"] for sizes in self.signatures.values() if sizes.get("fresh", 1) > 1]

    def write(self, folder: Path) -> Path:
        path = folder / MANIFEST_FILE
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        return path


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != MANIFEST_VERSION:
            raise BadInputError(
                f"{path} has version {stored['version']}, and this release reads {MANIFEST_VERSION}. Upgrade it."
            )
        for side in ("inputs", "outputs"):
            stored[side] = {name: _record(ManifestPort, port) for name, port in stored[side].items()}
        stored["requires"] = [_record(Requirement, rule) for rule in stored["requires"]]
        stored["decoder"] = stored["decoder"] and _record(Decoding, stored["decoder"])
        stored["check"] = stored.get("check") and _record(Check, stored["check"])
        return _record(Manifest, stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInputError(
            f"{path} is not a manifest of this tool: {brief(error)}. Convert the model again."
        ) from None


def _record(kind: type[_Record], stored: Mapping[str, Any]) -> _Record:
    """Build a record from its stored fields, and ignore those that a later release added."""
    known = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in stored.items() if name in known})


def to_size(dim: ex.Dim) -> Size:
    def applied(operator: str, operands: list[Size]) -> Size:
        return operands[0] if len(operands) == 1 else [operator, *operands]

    def of_atom(atom: ex.Atom) -> Size:
        return atom.text if atom.kind == "symbol" else [atom.kind, *map(to_size, atom.args)]

    if isinstance(dim, int) or not ex.is_known(dim):
        return dim if isinstance(dim, int) else None
    terms = [
        applied("*", [*map(of_atom, monomial), *[factor] * (factor != 1 or not monomial)])
        for monomial, factor in ex.ordered_terms(dim)
    ]
    return applied("+", terms)


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, list):
        return int(_OPERATORS[size[0]]([evaluate(operand, sizes) for operand in size[1:]]))
    return sizes[size] if isinstance(size, str) else int(size)

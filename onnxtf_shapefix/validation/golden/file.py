"""Read and write golden files. docs/golden-files.md describes the format.

One .npz holds the arrays, and under "meta" the JSON that says what they are.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import BadInputError, brief
from ...ir.decoder import DecoderSpec, decoder_spec
from ...runtime.runner import Port, Tensors
from ..probes.plan import CoverageGoal, Probe
from ..reference.expectations import Expectations
from .summaries import drawn_from

GOLDEN_VERSION = 3
# An output that is not stored whole has a sample under its own name, and a summary under the name with this suffix.
SUMMARY = " (summary)"
# A decoder's logits are stored once more with this suffix, for artifacts that return only the last position.
LAST = " (last position)"
HOW_TO_RECORD = "Record it with pytest --shapefix-update, or with onnxtf-shapefix golden --update."
_ARRAYS = ("feed", "expected", "undefined", "ties")
_PLAIN = (
    "sizes", "label", "past_bound", "skipped", "flags", "evidence", "refusal", "partial", "sensitivity", "is_given",
    "edge_inputs", "optional", "noisy", "reaches", "quiet_sensitivity", "tie_counts", "tie_shapes", "may_raise",
)  # fmt: skip
_STORED_AS = {"edge_inputs": "steered"}
_SINCE_VERSION_2 = ("notes", "lowest_scales", "saturating", "tied", "cases")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile)


class Weights(StrEnum):
    EXACT = "exact"  # as in the ONNX model
    ROUNDED = "rounded"  # stored in fewer bits, and computed with in floats
    INTEGER = "integer"  # on integer kernels


@dataclass(frozen=True)
class Source:
    """What a golden file was recorded from."""

    format: str = "onnx"
    weights: Weights = Weights.EXACT
    rounds_activations: bool = False  # so its outputs depend on the last bits of the arithmetic
    processor: str = ""


@dataclass(frozen=True, eq=False)
class Draw:
    """An input that is not stored, but drawn from a pool of values."""

    pool: np.ndarray
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """A probe as it is stored. Its feed lacks the inputs that are drawn."""

    probe: Probe
    draws: Mapping[str, Draw] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the outputs that are not stored whole

    def feed(self) -> Tensors:
        return self.probe.feed | {name: drawn_from(draw.pool, draw.shape) for name, draw in self.draws.items()}


@dataclass(frozen=True)
class RecordedText:
    spec: DecoderSpec
    start: Case  # its feed has the inputs that the loop cannot make up, such as an encoder's states
    prompt: list[int]
    tokens: list[int]  # the greedy ones
    table: np.ndarray | None  # the embeddings that stand for tokens, if the decoder takes no ids


@dataclass(frozen=True)
class Golden:
    known: Expectations  # without its probes, which are in `cases`
    cases: list[Case]
    source: Source = Source()
    decoding: RecordedText | None = None


def save_golden(golden: Golden, path: Path) -> None:
    arrays: dict[str, Any] = {}
    keys: dict[int, str] = {}

    def stored(values: np.ndarray) -> str:
        """Tensor names never become file names. An array that is shared, as a pool is, is stored once."""
        key = keys.setdefault(id(values), f"array_{len(keys)}")
        arrays[key] = values
        return key

    def entry_of(case: Case) -> dict[str, Any]:
        entry = {_STORED_AS.get(name, name): getattr(case.probe, name) for name in _PLAIN}
        for part in _ARRAYS:
            tensors = getattr(case.probe, part)
            entry[part] = tensors and {name: stored(values) for name, values in tensors.items()}
        draws = {name: {"pool": stored(draw.pool), "shape": draw.shape} for name, draw in case.draws.items()}
        return entry | {"draws": draws, "shapes": case.shapes}

    known = golden.known
    meta: dict[str, Any] = {"version": GOLDEN_VERSION, "source": asdict(golden.source)}
    meta |= {
        side: {name: asdict(port) for name, port in getattr(known, side).items()} for side in ("inputs", "outputs")
    }
    meta |= {name: getattr(known, name) for name in ("dims", "half_precision", "scales", *_SINCE_VERSION_2)}
    meta["probes"] = [entry_of(case) for case in golden.cases]
    if decoding := golden.decoding:
        meta["decoding"] = {
            "purposes": dict(decoding.spec.purposes),
            "logits": decoding.spec.logits,
            "states": decoding.spec.pairs(),
            "start": entry_of(decoding.start),
            "prompt": decoding.prompt,
            "tokens": decoding.tokens,
            "table": None if decoding.table is None else stored(decoding.table),
        }
    with path.open("wb") as file:
        np.savez_compressed(file, meta=np.frombuffer(json.dumps(meta).encode(), np.uint8), **arrays)


def load_golden(path: Path) -> Golden:
    if not path.exists():
        raise BadInputError(f"the golden file {path} does not exist. {HOW_TO_RECORD}")
    try:
        with np.load(path) as archive:
            meta = json.loads(archive["meta"].tobytes())
            if meta["version"] > GOLDEN_VERSION:
                raise BadInputError(
                    f"{path} is a golden file of version {meta['version']}. Upgrade onnxtf-shapefix to read it."
                )
            cases = [_read_case(entry, archive) for entry in meta["probes"]]
            decoding = _read_decoding(meta["decoding"], archive) if "decoding" in meta else None
        source = meta.get("source", {})
        source = Source(**source | {"weights": Weights(source.get("weights", Weights.EXACT))})
        return Golden(_read_outline(meta), cases, source, decoding)
    except _UNREADABLE as error:
        raise BadInputError(
            f"{path} cannot be read as a golden file: {brief(error)}. If Git LFS holds it, run git lfs pull."
        ) from None


def require_replaceable(path: Path) -> None:
    """Recording replaces only a golden file, so that a slip in the arguments cannot cost a model or a feed."""
    if path.is_file() and not path.stat().st_size:
        return
    try:
        with np.load(path) as archive:
            json.loads(archive["meta"].tobytes())["probes"]
    except FileNotFoundError:
        return
    except _UNREADABLE:
        raise BadInputError(f"{path} exists and is not a golden file. Give another name, or delete it.") from None


def _read_case(entry: Mapping[str, Any], archive: Mapping[str, np.ndarray]) -> Case:
    parts: dict[str, Any] = {name: entry[key] for name in _PLAIN if (key := _STORED_AS.get(name, name)) in entry}
    for part in (part for part in _ARRAYS if part in entry):
        parts[part] = entry[part] and {name: archive[key] for name, key in entry[part].items()}
    parts["reaches"] = [CoverageGoal(*goal) for goal in parts.get("reaches", ())]
    draws = {name: Draw(archive[draw["pool"]], tuple(draw["shape"])) for name, draw in entry.get("draws", {}).items()}
    return Case(Probe(**parts), draws, {name: tuple(shape) for name, shape in entry.get("shapes", {}).items()})


def _read_decoding(entry: Mapping[str, Any], archive: Mapping[str, np.ndarray]) -> RecordedText:
    spec = decoder_spec([entry["logits"]], entry["purposes"], entry["states"])
    table = entry["table"] and archive[entry["table"]]
    return RecordedText(spec, _read_case(entry["start"], archive), entry["prompt"], entry["tokens"], table)


def _read_outline(meta: Mapping[str, Any]) -> Expectations:
    def ports(side: str) -> dict[str, Port]:
        return {
            name: Port(port["dtype"], None if port["shape"] is None else tuple(port["shape"]))
            for name, port in meta[side].items()
        }

    later = {name: meta[name] for name in _SINCE_VERSION_2 if name in meta}
    later["cases"] = [CoverageGoal(*goal) for goal in later.get("cases", ())]
    return Expectations(
        ports("inputs"), ports("outputs"), meta["dims"], [], meta["half_precision"], meta["scales"], **later
    )

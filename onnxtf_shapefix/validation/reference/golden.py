"""Golden files: probes with the original's answers, so that a later check needs no ONNX file.

One .npz holds the arrays, and under "meta" the JSON that says what they are.
"""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import BadInputError, brief
from ...runtime.runner import Port
from ..probes.plan import CoverageGoal, Probe
from .expectations import Expectations

GOLDEN_VERSION = 2
_ARRAYS = ("feed", "expected", "undefined", "ties")
_PLAIN = (
    "sizes", "label", "past_bound", "skipped", "flags", "evidence", "refusal", "partial", "sensitivity", "is_given",
    "edge_inputs", "optional", "noisy", "reaches", "quiet_sensitivity", "tie_counts", "tie_shapes",
)  # fmt: skip
_STORED_AS = {"edge_inputs": "steered"}
_SINCE_VERSION_2 = ("notes", "lowest_scales", "saturating", "tied", "cases")


def save_golden(expectations: Expectations, path: Path) -> None:
    arrays: dict[str, Any] = {}

    def stored(values: np.ndarray) -> str:
        arrays[key := f"array_{len(arrays)}"] = values  # tensor names never become file names
        return key

    probes = []
    for probe in expectations.probes:
        probes.append({_STORED_AS.get(name, name): getattr(probe, name) for name in _PLAIN})
        for part in _ARRAYS:
            tensors = getattr(probe, part)
            probes[-1][part] = tensors and {name: stored(values) for name, values in tensors.items()}
    ports = {
        side: {name: asdict(port) for name, port in getattr(expectations, side).items()}
        for side in ("inputs", "outputs")
    }
    meta = {"version": GOLDEN_VERSION, **ports, "dims": expectations.dims, "probes": probes}
    meta |= {"half_precision": expectations.half_precision, "scales": expectations.scales}
    meta |= {name: getattr(expectations, name) for name in _SINCE_VERSION_2}
    with path.open("wb") as file:
        np.savez_compressed(file, meta=np.frombuffer(json.dumps(meta).encode(), np.uint8), **arrays)


def load_golden(path: Path) -> Expectations:
    try:
        with np.load(path) as archive:
            meta = json.loads(archive["meta"].tobytes())
            if meta["version"] > GOLDEN_VERSION:
                raise BadInputError(
                    f"{path} is a golden file of version {meta['version']}. Upgrade onnxtf-shapefix to read it."
                )
            probes = []
            for entry in meta["probes"]:
                tensors: dict[str, Any] = {
                    part: entry[part] and {k: archive[v] for k, v in entry[part].items()}
                    for part in _ARRAYS
                    if part in entry
                }
                plain = {name: entry[key] for name in _PLAIN if (key := _STORED_AS.get(name, name)) in entry}
                probes.append(Probe(**plain, **tensors))
                probes[-1].reaches = [CoverageGoal(*case) for case in probes[-1].reaches]
        inputs, outputs = (
            {
                name: Port(port["dtype"], None if port["shape"] is None else tuple(port["shape"]))
                for name, port in meta[side].items()
            }
            for side in ("inputs", "outputs")
        )
        later = {name: meta[name] for name in _SINCE_VERSION_2 if name in meta}
        later["cases"] = [CoverageGoal(*case) for case in later.get("cases", ())]
        return Expectations(inputs, outputs, meta["dims"], probes, meta["half_precision"], meta["scales"], **later)
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise BadInputError(
            f"{path} cannot be read as a golden file: {brief(error)}. Write it with write_golden."
        ) from None

"""Open a converted model for decoding, with what the report beside it says of its inputs."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from ..errors import BadInputError, ShapefixError, brief
from ..formats import detect_format
from ..formats.running import Runner
from ..options import Options
from ..results import REPORT_NAME
from .layout import Layout, lay_out, purposes_from_names


def open_runner(artifact: Path) -> Runner:
    format, path = detect_format(artifact)
    format.require_runtime(Options())
    try:
        return format.runner(path, Options())
    except ShapefixError:
        raise
    except Exception as error:  # the runtimes' errors share no narrower class
        raise BadInputError(f"{artifact} cannot be loaded: {brief(error)}. Convert the model again.") from None


def layout_of(artifact: Path, runner: Runner) -> Layout:
    inputs, outputs = runner.interface.inputs, runner.interface.outputs
    stored_inputs, stored_outputs = _reported(artifact)
    if set(stored_inputs) == set(inputs) and set(stored_outputs) == set(outputs) and all(stored_inputs.values()):
        return lay_out({name: inputs[name] for name in stored_inputs}, list(stored_outputs), stored_inputs)
    logits_first = sorted(outputs, key=lambda name: "logits" not in name)
    purposes = purposes_from_names(inputs)
    if "logits" not in logits_first[0]:
        purposes = dict.fromkeys(purposes, "other")
    return lay_out(inputs, logits_first, purposes)


def _reported(artifact: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The purpose of each input and output, in the model's order. Empty without a report."""
    for folder in (artifact, artifact.parent):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            report = json.loads((folder / REPORT_NAME).read_bytes())
            inputs, outputs = (
                {report["renamed"].get(t["name"], t["name"]): t.get("purpose") for t in report["inspection"][side]}
                for side in ("inputs", "outputs")
            )
            return inputs, outputs
    return {}, {}

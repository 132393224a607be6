"""Open a converted model for decoding, with what the report beside it says of its inputs."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadInputError, ShapefixError, brief
from ..formats import detect_format
from ..ir.decoder import DecoderPlan, Purpose, plan_decoder
from ..options import Options
from ..results import REPORT_NAME
from ..runtime.runner import Port, Runner, Tensors
from ..system.deferred import Deferred
from .session import GrowingSession, Session, StaticSession


@dataclass(frozen=True)
class OpenDecoder:
    purposes: Mapping[str, Purpose]
    begin: Callable[[Tensors], Session]  # from an encoder's states and mask, if it reads them


def open_runner(artifact: Path) -> Runner:
    format, path = detect_format(artifact)
    format.require_runtime(Options())
    return _loaded(format.runner, path, Options())


def open_decoder(artifact: Path) -> OpenDecoder:
    format, path = detect_format(artifact)
    if format.open_decoder:
        static = _loaded(format.open_decoder, path)
        return OpenDecoder(
            {name: port.purpose for name, port in static.manifest.inputs.items()},
            lambda given: StaticSession(static, given),
        )
    runner = open_runner(artifact)
    plan = _plan_of(artifact, runner)
    return OpenDecoder(plan.purposes, lambda given: GrowingSession(plan, runner.interface.inputs, runner.run, given))


def _loaded(load: Deferred, path: Path, *arguments: Any) -> Any:
    try:
        return load(path, *arguments)
    except ShapefixError:
        raise
    except Exception as error:  # the runtimes' errors share no narrower class
        raise BadInputError(f"{path} cannot be loaded: {brief(error)}. Convert the model again.") from None


def _plan_of(artifact: Path, runner: Runner) -> DecoderPlan:
    inputs, outputs = runner.interface.inputs, runner.interface.outputs
    stored_inputs, stored_outputs = _reported(artifact)
    is_its_report = set(stored_inputs) == set(inputs) and set(stored_outputs) == set(outputs)
    if is_its_report and all(spec.get("purpose") for spec in stored_inputs.values()):
        purposes = {name: spec["purpose"] for name, spec in stored_inputs.items()}
        known = {spec["continues"]: name for name, spec in stored_outputs.items() if spec.get("continues")}
        return plan_decoder(list(stored_outputs), purposes, known)
    logits_first = sorted(outputs, key=lambda name: "logits" not in name)
    purposes = purposes_from_names(inputs)
    if "logits" not in logits_first[0]:
        purposes = dict.fromkeys(purposes, "other")
    return plan_decoder(logits_first, purposes, {})


def _reported(artifact: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report's entry for each input and output, by the artifact's names, in order. Empty without a report."""
    for folder in (artifact, artifact.parent):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            report = json.loads((folder / REPORT_NAME).read_bytes())
            own = report["renamed"].get
            inputs, outputs = (
                {
                    own(t["name"], t["name"]): t | {"continues": own(t.get("continues"), t.get("continues"))}
                    for t in side
                }
                for side in (report["inspection"]["inputs"], report["inspection"]["outputs"])
            )
            return inputs, outputs
    return {}, {}


def purposes_from_names(inputs: Mapping[str, Port]) -> dict[str, Purpose]:
    """For an artifact without its report, where the graph's word is not to be had: Hugging Face's conventions."""

    def purpose(name: str, port: Port) -> Purpose:
        of_encoder = "encoder" in name
        if "mask" in name:
            return "encoder_mask" if of_encoder else "mask"
        if port.dtype == "bool":
            return "use_cache"
        if "position" in name:
            return "positions"
        if "past" in name or "cache" in name:
            return "encoder_cache" if of_encoder else "cache"
        if port.dtype.startswith("float"):
            return "encoder_states"
        return "other" if "type" in name else "tokens"

    return {name: purpose(name.lower(), port) for name, port in inputs.items()}

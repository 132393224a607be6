"""Tell a token that integer kernels sent to another expert from a fault in those kernels.

They round activations by about 1%, which changes many a router's choice. Where their simulation reroutes a token its
error hides a wrong kernel, and where only they do, a right file misses. So the kernels are also compared on a copy of
the file whose routers always choose the same experts:

    before   TOPK_V2(scores)
    after    TOPK_V2(MINIMUM(MAXIMUM(scores, constant), constant))
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...tflite.builder import GraphEditor
from ...tflite.flatbuffer import LiteModel
from ...tflite.graph import Operator
from ..comparator import has_other_values
from ..comparison import Result
from ..context import Context
from ..reference.routers import find_routers
from . import integer_file

# A wrong kernel in a router, or in an expert that the copy never runs, spoils more of the probes than this.
_MOST_REROUTED = 1 / 3
_NAME = "with the routing fixed"
_MESSAGE = f"rounding sent a token to another expert; {_NAME}, the kernels match"


def compare_kernels(context: Context) -> list[Result]:
    """Compare the integer kernels with their simulation, and in a mixture of experts again with the routing fixed."""
    [result] = integer_file.compare_kernels(context)
    if not (routers := find_routers(context.baseline.flow)):
        return [result]
    context.say(f"comparing again {_NAME}")
    again = _with_fixed_routing(context, {len(router.experts) for router in routers})
    objections = [replace(objection, reason=f"{_NAME}, {objection.reason}") for objection in again.objections]
    again = Result(f"{again.name}, {_NAME}", objections, comparison=again.comparison, probes=again.probes)
    missed = [index for index, probe in enumerate(result.probes) if has_other_values(probe)]
    compared = sum(probe.status in ("match", "mismatch") for probe in result.probes)
    if objections or not 0 < len(missed) <= _MOST_REROUTED * compared:
        return [result, again]
    probes = [
        replace(again.probes[index], message=_MESSAGE) if index in missed else probe
        for index, probe in enumerate(result.probes)
    ]
    objections = [objection for objection in result.objections if objection.probe not in missed]
    note = f"at {len(missed)} of the probes {_MESSAGE}"
    return [replace(result, probes=probes, objections=objections, notes=[*result.notes, note]), again]


def _with_fixed_routing(context: Context, expert_counts: Collection[int]) -> Result:
    artifact = context.artifact
    with tempfile.TemporaryDirectory(dir=context.baseline.scratch) as name:
        files = tuple(Path(name, file.name) for file in artifact.files)
        for source, target in zip(artifact.files, files, strict=True):
            if source.suffix == ".tflite":
                context.worker.call(fix_routing, source, target, expert_counts)
            else:
                shutil.copy(source, target)
        path = Path(name) if artifact.path.is_dir() else Path(name, artifact.path.name)
        copy = replace(context, artifact=replace(artifact, path=path, files=files))
        vars(copy).update(probes=context.probes, expectations=context.expectations)  # the oracle has run them
        [result] = integer_file.compare_kernels(copy, against_copy=True)
    return result


def fix_routing(source: Path, target: Path, expert_counts: Collection[int]) -> None:
    """Write a copy in which each TopK over one of these numbers of scores sees constants."""
    lite = LiteModel.read(source)
    for editor in (GraphEditor(lite, graph, "fixed_routing") for graph in lite.subgraphs):
        for operator in editor.take_operators():
            if operator.kind == Operator.TOPK_V2 and (count := editor.shape(operator.inputs[0])[-1]) in expert_counts:
                scores = editor.constant(np.linspace(0.5, 1, count), np.float32)  # they may serve as weights too
                raised = editor.elementwise(Operator.MAXIMUM, operator.inputs[0], scores)
                operator.inputs[0] = editor.elementwise(Operator.MINIMUM, raised, scores)
            editor.keep(operator)
    lite.write(target)
